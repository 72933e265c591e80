"""Many means in many groups at once, with the errors that a sample would give each alone."""

from wdro_core.inference._rows_behind import RowsBehind
from wdro_core.inference.batch._means import GroupMeans, group_means
from wdro_core.inference.batch._measures import Measures

__all__ = ["GroupMeans", "Measures", "RowsBehind", "group_means"]
