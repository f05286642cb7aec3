"""The schedule, the optimiser and the run's bookkeeping."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from upsnet.config.section import Count, Natural, OneOrMany, Positive, Section, Share, Weight


class TrainConfig(Section):
    steps: Count = 90_000
    """Length of the schedule, in optimiser steps."""
    minutes: Positive | None = None
    """Training time that the schedule is fitted to, in place of `train.steps`. Start-up and evaluation are extra."""
    batch_size: Count = 16
    """Images in one step, over all ranks."""
    images_per_pass: Count = 1
    """Images in one forward pass of a rank. A rank with more to do accumulates."""
    seed: Natural = 0
    """Seeds the initial weights, sample order, augmentation and RoI sampling."""
    init_from: Path | None = None
    """Weights to start from: a model of ours, a published checkpoint or a torchvision Mask R-CNN."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """`muon` orthogonalises the updates of the hidden layers above the backbone, and leaves the rest to AdamW."""
    lr: Positive = 0.02
    """Peak learning rate."""
    backbone_lr_factor: Positive = 1.0
    """The backbone's rate, as a multiple of `train.lr`."""
    bias_lr_factor: Positive = 2.0
    """The biases' rate, as a multiple of their layer's."""
    momentum: Annotated[Share, Field(lt=1)] = 0.9
    """The momentum of SGD and Muon, and AdamW's first beta."""
    weight_decay: Weight = 1e-4
    """Weight decay. Biases and norm layers have none."""
    schedule: Literal["step", "poly", "cosine"] = "step"
    """How the rate decays."""
    decay_steps: Annotated[tuple[Count, ...], OneOrMany] = (60_000, 80_000)
    """Where the `step` schedule divides the rate by 10. With `train.minutes` they are shares of `train.steps`."""
    warmup_steps: Natural = 1500
    """Steps of linear warm-up from a tenth of the rate. It takes at most a tenth of `train.minutes`."""
    clip_norm: Positive | None = None
    """Cap on the gradient's global L2 norm."""
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """Precision of convolutions and linear layers. Box arithmetic and losses stay in float32."""
    compress_gradients: bool = False
    """Send gradients between ranks as float16, under the loss scale."""
    log_every: Count = 20
    """Steps between lines of `metrics.jsonl`, each of which holds the means since the last."""
    checkpoint_every: Count = 2000
    """Steps between checkpoints."""
    checkpoint_minutes: Annotated[Positive, Field(le=15)] = 10
    """Longest time between checkpoints."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept."""
    validate_every: Count | None = 10_000
    """Steps between validations, which keep the model with the highest PQ as `best.safetensors`."""
    final_eval: bool = True
    """Evaluate on the validation split when training ends."""
    max_bad_steps: Count = 10
    """The run goes back to a healthy checkpoint once bad steps outnumber good ones by this many."""
    blowup_factor: Annotated[Positive, Field(gt=1)] = 10
    """A step counts as bad when its loss is over this many times the lowest running mean so far."""
    max_rollbacks: Natural = 3
    """How often the run may go back, each time at half the rate, before it ends as diverged."""
    timeout: Positive | None = 600
    """Seconds without progress after which a rank or loader worker counts as hung. `null` waits for ever."""
