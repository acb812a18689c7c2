"""Optimizers, and the settings that all of them take."""

from ferrule.graph.optimizer import Group, Step
from ferrule.optimizers.adam import Adam, AdamW
from ferrule.optimizers.clipping import ByGlobalNorm, ByNorm, ByValue
from ferrule.optimizers.regularization import L1, L2
from ferrule.optimizers.rmsprop import RMSProp
from ferrule.optimizers.sgd import SGD

__all__ = ["L1", "L2", "SGD", "Adam", "AdamW", "ByGlobalNorm", "ByNorm", "ByValue", "Group", "RMSProp", "Step"]
