"""The part of a pedigree or a relationship matrix that is connected to some individuals.

The other individuals are independent of them, so they affect neither the fit nor its predictions.
"""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from spark_em.core.arrays import Integers
from spark_em.models.mixed.kinship import Kinship, Pedigree, Relationship


def select_relatives(kinship: Kinship, ids: Sequence[str]) -> Kinship:
    """Return the connected components that contain any of `ids`; if there is none, all."""
    labels, members = _find_components(kinship)
    selected_labels = {labels[individual] for individual in ids if individual in labels}
    if not 0 < len(selected_labels) < len(members):
        return kinship
    indices = np.sort(np.concatenate([members[label] for label in selected_labels]))
    selected_ids = tuple(kinship.ids[index] for index in indices)
    if isinstance(kinship, Relationship):
        return Relationship(selected_ids, kinship.matrix[np.ix_(indices, indices)])
    sires = tuple(kinship.sires[index] for index in indices)
    return Pedigree(selected_ids, sires, tuple(kinship.dams[index] for index in indices))


@functools.lru_cache(maxsize=1)  # All keys of a fit share one kinship.
def _find_components(kinship: Kinship) -> tuple[dict[str, int], list[Integers]]:
    """Return each id's connected component, and the indices of each component's ids."""
    _, labels = connected_components(_build_graph(kinship), directed=False)
    order: Integers = np.argsort(labels)
    members = np.split(order, np.cumsum(np.bincount(labels))[:-1])
    return dict(zip(kinship.ids, labels.tolist(), strict=True)), members


def _build_graph(kinship: Kinship) -> sparse.csr_array:
    if isinstance(kinship, Relationship):
        return sparse.csr_array(kinship.matrix != 0)
    count = len(kinship.ids)
    indices = {individual: index for index, individual in enumerate(kinship.ids)}
    offspring = list(range(count)) * 2
    pairs = zip(offspring, kinship.sires + kinship.dams, strict=True)
    parents = [indices.get(parent, index) for index, parent in pairs]
    return sparse.csr_array((np.ones(len(parents)), (offspring, parents)), (count, count))
