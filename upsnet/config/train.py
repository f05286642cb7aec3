"""The schedule, the optimiser and the run's bookkeeping."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from upsnet.config.section import Count, Fraction, Natural, OneOrMany, Positive, Section, Weight


class TrainConfig(Section):
    steps: Count = 90_000
    """Length of the run, in optimiser steps."""
    minutes: Positive | None = None
    """Length of the run in minutes of training, in place of `train.steps`. The schedule is fitted to it. Start-up,
    validation and the final evaluation are extra."""
    batch_size: Count = 16
    """Images in one step, over all ranks."""
    images_per_pass: Count = 1
    """The micro-batch: images in one forward pass of a rank. With mixed image sizes, values over 1 change the losses
    slightly. Accepts `auto`: on a GPU, up to a megapixel of crops if all pad to one size, and otherwise 1.

    The images of a micro-batch are padded to the largest, and the padding reaches the global context, group norm and
    the features near the border.
    """
    sample_reuse: Annotated[Count, Field(le=16)] = 1
    """How many steps train on each sample; a wholly frozen backbone runs only in the first. Accepts `auto`: 2 with such
    a backbone.

    The backbone's maps are kept for about 100 samples.
    """
    seed: Natural = 0
    """Seeds the initial weights, the order of the images, augmentation and RoI sampling."""
    init_from: Path | None = None
    """Weights to start from: a model file, a published checkpoint, a torchvision Mask R-CNN, or `maskrcnn_resnet50_fpn`
    for its COCO weights."""
    teacher: Path | None = None
    """A trained model of the same classes, to learn from too. It labels the images of `data.unlabelled`, or else the
    training images a second time."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """The optimiser. `muon` uses Muon for the hidden layers above the backbone, and AdamW for the rest."""
    lr: Positive = 0.02
    """Peak learning rate."""
    backbone_lr_factor: Positive = 1.0
    """The backbone's learning rate, as a multiple of `train.lr`."""
    backbone_layer_decay: Annotated[Fraction, Field(gt=0)] = 1.0
    """Each stage or block of the backbone has this multiple of the learning rate of the one after it."""
    backbone_delay: Annotated[Fraction, Field(le=0.5)] = 0.0
    """Fraction of the run in which the pretrained backbone is not updated. Its rate then rises over as long again."""
    bias_lr_factor: Positive = 2.0
    """The biases' learning rate, as a multiple of their layer's."""
    momentum: Annotated[Fraction, Field(lt=1)] = 0.9
    """The momentum of SGD and Muon, and AdamW's first beta."""
    weight_decay: Weight = 1e-4
    """Weight decay. Biases and norm layers have none."""
    schedule: Literal["step", "poly", "cosine"] = "step"
    """How the learning rate falls: by a factor of 10 at each of `train.decay_steps`, or to zero as a power of 0.9 or
    along a cosine."""
    decay_steps: Annotated[tuple[Count, ...], OneOrMany] = (60_000, 80_000)
    """The steps at which `train.schedule=step` divides the learning rate by 10. With `train.minutes`, each stands for
    its fraction of `train.steps`."""
    warmup_steps: Natural = 1500
    """Steps over which the learning rate rises linearly from a tenth of `train.lr`. With `train.minutes`, this takes at
    most a tenth of the time."""
    clip_norm: Positive | None = None
    """Cap on the L2 norm of the whole gradient. Unless set, gradients are not clipped."""
    precision: Literal["float32", "bfloat16", "float16", "auto"] = "float32"
    """Precision of convolutions and linear layers in training. Box arithmetic and losses stay in float32. `auto` is
    bfloat16 on GPUs from Ampere on, float16 on a V100 or T4, and float32 on older ones and on a CPU."""
    tf32: bool = True
    """Use TF32 for float32 convolutions and matrix products in training. Only GPUs from Ampere on have it."""
    compile: bool = False
    """Compile the backbone and the FPN with `torch.compile` for training. That needs a C++ compiler, and minutes at
    each start."""
    compress_gradients: bool = False
    """Send gradients between ranks as float16, which halves the traffic. The loss is scaled so that they fit."""
    log_every: Count = 20
    """Steps between lines of `metrics.jsonl`, each of which holds the means since the last."""
    trackers: Annotated[tuple[Literal["mlflow", "wandb"], ...], OneOrMany] = ()
    """Experiment trackers that also get the settings, curves and scores: `mlflow`, `wandb` or both."""
    checkpoint_every: Count = 2000
    """Steps between checkpoints."""
    checkpoint_minutes: Annotated[Positive, Field(le=15)] = 10
    """Longest time between checkpoints, in minutes."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept. The last healthy one is kept too."""
    validate_every: Count | Literal["auto"] | None = "auto"
    """Steps between validations on the whole split, or `null` for none. `auto` validates at each fifth of the run, on a
    subset if time is short.

    In a long run, `auto` validates every 10,000 steps.
    """
    patience: Count | None = None
    """End the run once this many validations in a row have brought no higher PQ; on under 50 images, a clearly lower
    one. Unless set, it runs to its end."""
    final_eval: bool = True
    """Evaluate the finished model on the whole validation split, into the run's `eval/` folder."""
    max_bad_steps: Count = 10
    """The run goes back to a healthy checkpoint once bad steps outnumber good ones by this many. A step is bad if its
    loss or gradient is not finite, or its loss has blown up."""
    blowup_factor: Annotated[Positive, Field(gt=1)] = 10
    """A step counts as bad when its loss is over this many times the lowest running mean of the loss so far."""
    max_rollbacks: Natural = 3
    """How often the run may go back to a healthy checkpoint, each time at half the learning rate, before it ends as
    diverged."""
    timeout: Positive | None = 600
    """Seconds without progress after which a rank or a loader worker counts as hung, and the job is ended. Start-up,
    saving and evaluation get at least 30 minutes. `null` waits for ever."""
