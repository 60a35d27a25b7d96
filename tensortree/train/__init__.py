"""The training state, the compiled step, and the loop around it."""

from tensortree.train.callbacks import Callback
from tensortree.train.checkpoint_manager import Checkpoints
from tensortree.train.phases import UpdatePhase
from tensortree.train.state import TrainState
from tensortree.train.trainer import Trainer

__all__ = ["Callback", "Checkpoints", "TrainState", "Trainer", "UpdatePhase"]
