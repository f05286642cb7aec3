"""What a run tunes for PQ once it has finished training, and on which images."""

from upsnet.config.section import Count, Section

TUNABLE = ("score_threshold", "stuff_area_limit")  # each is a key of both `tune` and `test`


class TuneConfig(Section):
    score_threshold: bool = False
    """At the end of training, tune `test.score_threshold` and `test.class_thresholds` for PQ on training images, and
    store them with the model. Setting `test.score_threshold` alone turns this off, and a class that
    `test.class_thresholds` names keeps its value."""
    stuff_area_limit: bool = False
    """At the end of training, tune `test.stuff_area_limit` for PQ on training images, and store it with the model.
    Setting `test.stuff_area_limit` alone turns this off."""
    images: Count = 48
    """Most training images to tune on. One that is over 400x400 pixels, as the network sees it, counts as several.
    While they hold under 100 objects, up to twice as many are taken."""
    holdout: bool = False
    """Keep the images to tune on out of training, up to a tenth of all. This suits a long run, which comes to know its
    training images far better than new ones."""

    @property
    def is_on(self) -> bool:
        return self.score_threshold or self.stuff_area_limit
