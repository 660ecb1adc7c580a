"""Replay buffers for Stable-Baselines3's off-policy algorithms. They need version 2.7 or later."""

import sys

from ._sb3 import rows
from ._sb3.buffer import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from ._sb3.her import HerReplayBuffer
from ._sb3.saving import SavedRows as SavedRows  # saved files name it here

__all__ = ["DictReplayBuffer", "HerReplayBuffer", "NStepReplayBuffer", "ReplayBuffer"]

# Pickles from version 0.1.0 name `Rows` by its old module. The alias is in place before pickle looks for it,
# because the buffer's own class is loaded first.
sys.modules["replayring._sb3_rows"] = rows
