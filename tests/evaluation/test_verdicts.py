from collections import Counter

import numpy as np
import pytest

from tests.evaluation.test_panoptic_quality import pair
from upsnet.evaluation.panoptic_quality import match_segments
from upsnet.evaluation.pictures import typical_errors
from upsnet.evaluation.verdicts import VERDICT, Cause, CountedAs, confusion_matrix, judge, points_lost, stat_of


def causes(verdicts):
    return {(CountedAs(v["counted_as"]).name, int(v["segment"])): Cause(v["cause"]).name for v in verdicts}


def slow_causes(truth, prediction):
    """The rules as the manual words them, on one mask at a time."""
    labels = {t + 1: truth.ids == t + 1 for t in np.flatnonzero(~truth.crowd) if t + 1 in truth.ids}
    found = {p: (prediction.ids == p) & (truth.ids > 0) for p in np.unique(prediction.ids) if p}
    pairs = [(t, p) for t in labels for p in found]
    both = {(t, p): (labels[t] & found[p]).sum() for t, p in pairs}
    iou = {(t, p): both[t, p] / (labels[t] | found[p]).sum() for t, p in pairs}
    alike = [(t, p) for t, p in pairs if truth.classes[t - 1] == prediction.classes[p - 1]]
    matched = {t: p for t, p in alike if iou[t, p] > 0.5}

    def is_false(p):
        crowds = np.flatnonzero(truth.crowd & (truth.classes == prediction.classes[p - 1])) + 1
        excusing = [0, *[crowd for crowd in crowds if crowd in truth.ids][-1:]]
        return p not in matched.values() and np.isin(truth.ids[prediction.ids == p], excusing).mean() <= 0.5

    def is_split(t, p):
        pieces = [q for s, q in alike if s == t and both[s, q] > found[q].sum() / 2]
        return p in pieces and len(pieces) > 1 and sum(both[t, q] for q in pieces) > labels[t].sum() / 2

    def is_merged(t, p):
        covered = [s for s, q in alike if q == p and both[s, q] > labels[s].sum() / 2]
        return t in covered and len(covered) > 1

    rules = {
        "WRONG_CLASS": lambda t, p: (t, p) not in alike and iou[t, p] > 0.5 and is_false(p),
        "SPLIT": is_split,
        "MERGED": is_merged,
        "OUTLINE": lambda t, p: (t, p) in alike and t not in matched and p not in matched.values() and iou[t, p] > 0.1,
    }

    def cause(candidates, default):
        return next((name for name, holds in rules.items() if any(holds(t, p) for t, p in candidates)), default)

    return {
        **{("TRUE_POSITIVE", t): "OUTLINE" for t in matched},
        **{("FALSE_NEGATIVE", t): cause([(t, p) for p in found], "MISSED") for t in labels if t not in matched},
        **{("FALSE_POSITIVE", p): cause([(t, p) for t in labels], "FALSE") for p in found if is_false(p)},
    }


def test_verdicts_agree_with_a_slow_reference_and_add_up_to_pq():
    random, seen = np.random.default_rng(0), Counter()
    for _ in range(200):
        true_ids, ids = (np.sort(random.integers(1, 7, 30)) * (random.random(30) < 0.9) for _ in range(2))
        true_ids, ids = (
            random.permutation([0, 1, 2, 3, 4, 5, 6])[np.minimum(x, random.integers(3, 7))] for x in (true_ids, ids)
        )
        classes = random.choice(3, (2, 6), p=[0.15, 0.7, 0.15])
        truth, prediction = pair(true_ids, classes[0], ids, classes[1], crowd=random.integers(1, 12, 1))
        matching = match_segments(truth, prediction)
        verdicts, stat = judge(matching), matching.stat()
        assert causes(verdicts) == slow_causes(truth, prediction)
        seen.update((outcome, cause) for (outcome, _), cause in causes(verdicts).items())

        whole = stat.qualities()["pq"] + points_lost(verdicts, 3).sum(1) / stat.weights()
        assert whole[~np.isnan(whole)] == pytest.approx(1, abs=1e-12)
        for name, sums in vars(stat_of(verdicts, 3)).items():
            assert sums == pytest.approx(getattr(stat, name))
        matrix = confusion_matrix(verdicts, 3)
        assert matrix.diagonal().tolist() == [*stat.tp, 0]
        assert (matrix.sum(1)[:3] == stat.tp + stat.fn).all() and (matrix.sum(0)[:3] == stat.tp + stat.fp).all()
    assert len(seen) == 11 and min(seen.values()) >= 5


@pytest.mark.parametrize(
    ("case", "cause", "points"),
    [
        (([1, 1, 1, 1], [1], [0, 0, 0, 0], []), Cause.MISSED, [0, 0.5, 0]),
        (([1] * 20, [0], [2] + [1] * 19, [0, 2]), Cause.FALSE, [0, 0, 0.5]),
        (([1, 1, 1, 1], [1], [1, 1, 1, 1], [2]), Cause.WRONG_CLASS, [0, 0.5, 0.5]),
        (([1, 1, 1, 1], [1], [1, 1, 2, 2], [1, 1]), Cause.SPLIT, [0, 1.5, 0]),
        (([1, 1, 2, 2], [1, 1], [1, 1, 1, 1], [1]), Cause.MERGED, [0, 1.5, 0]),
        (([1, 1, 1, 1], [1], [1, 1, 1, 0], [1]), Cause.OUTLINE, [0, 0.25, 0]),
        (([1, 1, 1, 1], [1], [1, 0, 0, 0], [1]), Cause.OUTLINE, [0, 1, 0]),
    ],
)
def test_a_planted_error_is_charged_to_its_cause(case, cause, points):
    assert points_lost(judge(match_segments(*pair(*case))), 3)[:, cause].tolist() == points


def test_typical_errors_follow_the_loss_and_spread_over_sizes():
    verdicts = np.zeros(76, VERDICT)
    verdicts["counted_as"], verdicts["area"] = CountedAs.FALSE_NEGATIVE, np.arange(76)[::-1]
    verdicts["cause"][50:60] = Cause.SPLIT
    verdicts[60:] = CountedAs.TRUE_POSITIVE, Cause.OUTLINE, 0, -1, 1, 5, 0.76  # good matches are no errors to show
    assert [row for _, _, row in typical_errors(verdicts, 2)] == [44, 34, 24, 14, 4, 54]
