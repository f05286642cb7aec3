"""Simple Copy-Paste (Ghiasi et al., 2021)."""

import numpy as np

from upsnet.data.labels import Labelled


def paste_objects(target: Labelled, donor: Labelled, num_stuff: int, rng: np.random.Generator) -> Labelled:
    """Lay a random half of the donor's objects over the target, in the places they have in the donor."""
    chosen = (donor.classes >= num_stuff) & ~donor.crowd & (rng.random(len(donor.classes)) < 0.5)
    common = tuple(slice(min(sides)) for sides in zip(target.ids.shape, donor.ids.shape, strict=True))
    pasted = np.concatenate([[False], chosen])[donor.ids[common]]
    image, ids = target.image.copy(), target.ids.copy()
    image[common][pasted] = donor.image[common][pasted]
    ids[common][pasted] = donor.ids[common][pasted] + len(target.classes)
    classes, crowd = np.concatenate([target.classes, donor.classes]), np.concatenate([target.crowd, donor.crowd])
    return Labelled(image, ids, classes, crowd)
