from random import Random

from upsnet.storage.disk_dict import DiskDict


def test_it_behaves_like_a_dict(monkeypatch):
    monkeypatch.setattr("upsnet.storage.disk_dict._KEYS_AT_A_TIME", 3)
    random, ours, plain = Random(0), DiskDict(), {}
    keys = ["", "0", "a", "A", "a\0b", "\xe9", "\udcff", "'; --", *map(str, range(10, 20))]
    for step in range(400):
        key = random.choice(keys)
        if random.random() < 0.6:
            ours[key] = plain[key] = random.choice([None, step, [key, {"x": 0.1}]])
        else:
            assert ours.pop(key, 7) == plain.pop(key, 7)
        assert (list(ours.items()), len(ours), bool(ours)) == (list(plain.items()), len(plain), bool(plain))
        assert list(ours.sorted()) == sorted(plain)
    for key in ours:
        del ours[key]
    assert plain and not ours
