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
    """Images in one forward pass of a rank; a rank with more to do in a step adds up several passes. The images of a
    pass are padded to the largest, and the padding reaches the global context, group norm and features near the border.
    So with mixed sizes, values over 1 change the losses slightly."""
    sample_reuse: Annotated[Count, Field(le=16)] = 1
    """How many steps train on each sample. A backbone that is wholly frozen runs only in the first, and its maps for
    about 100 samples are kept, so a short run takes more steps. Accepts `auto`: 2 with such a backbone, and else 1."""
    seed: Natural = 0
    """Seeds the initial weights, the order of the images, augmentation and RoI sampling."""
    init_from: Path | None = None
    """Weights to start from: the file of a model of ours, a published checkpoint or a torchvision Mask R-CNN. The name
    `maskrcnn_resnet50_fpn` stands for torchvision's COCO weights, which are downloaded once."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """The optimiser. `muon` orthogonalises the updates of the hidden layers above the backbone, and leaves the other
    parameters to AdamW."""
    lr: Positive = 0.02
    """Peak learning rate."""
    backbone_lr_factor: Positive = 1.0
    """The backbone's learning rate, as a multiple of `train.lr`."""
    backbone_layer_decay: Annotated[Fraction, Field(gt=0)] = 1.0
    """Layer-wise learning rates: each layer of the backbone has this multiple of the rate of the layer after it. A
    layer is a stage of the ResNet, or a block of any other backbone."""
    backbone_delay: Annotated[Fraction, Field(le=0.5)] = 0.0
    """Fraction of the run in which the backbone's pretrained weights stay as they are, while the heads warm up. Their
    learning rate then rises linearly from zero, over as long again."""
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
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """Precision of convolutions and linear layers in training. Box arithmetic and losses stay in float32."""
    tf32: bool = True
    """Let a GPU round the inputs of float32 convolutions and matrix products to ten bits, so that tensor cores do the
    work. Sums and the optimiser keep float32. It has no effect on a CPU or on cards before Ampere."""
    compile: bool = False
    """Compile the backbone and the FPN with `torch.compile`, for all image sizes at once. That takes minutes at each
    start, and needs a C++ compiler. Validation and prediction are not compiled."""
    compress_gradients: bool = False
    """Send gradients between ranks as float16, which halves the traffic. The loss is scaled so that they fit."""
    log_every: Count = 20
    """Steps between lines of `metrics.jsonl`, each of which holds the means since the last."""
    trackers: Annotated[tuple[Literal["mlflow", "wandb"], ...], OneOrMany] = ()
    """Experiment trackers that also get the settings, curves and scores: `mlflow`, `wandb` or both. Each needs its
    package, and its own environment variables say where it logs to."""
    checkpoint_every: Count = 2000
    """Steps between checkpoints."""
    checkpoint_minutes: Annotated[Positive, Field(le=15)] = 10
    """Longest time between checkpoints, in minutes."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept. The last healthy one is kept too."""
    validate_every: Count | Literal["auto"] | None = "auto"
    """Steps between validations, which draw the PQ curve and keep the model with the highest PQ as `best.safetensors`.
    `auto` validates at each fifth of the run (every 10,000 steps in a long one), on as many of the images as a tenth of
    the training time allows. A number uses all images, and `null` turns validation off."""
    patience: Count | None = None
    """End the run once this many validations in a row have brought no higher PQ. Unless set, it runs to its end."""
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
