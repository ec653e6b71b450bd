"""Batches across a Ray cluster.

    this machine    target -> link -> driver          copies: what has been fetched
    the head        desk -> a coordinator a batch     dispatch, schedule, fleet: what runs where
                                                      store, plan, volumes: the batch on disk
    each node       node -> a local batch a chunk     chunk: what has come of one

Only `driver` and the actors import Ray, each in a process of its own. The host never does.
"""

from runward.targets.ray.target import RayTarget

__all__ = ["RayTarget"]
