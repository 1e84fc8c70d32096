"""Losses whose classes are sharded over a process group."""

import pytest
import torch
from adapters.rank_checks import check_rank
from processes import run_in_processes

import crossent as ce


@pytest.mark.parametrize("world_size", [2, 3])
def test_uneven_shards_match_the_unsharded_result(world_size, tmp_path):
    run_in_processes(check_rank, world_size, tmp_path)


def test_process_group_requires_tensors_and_class_indices():
    with pytest.raises(TypeError, match="PyTorch tensors"):
        ce.softmax_cross_entropy([[0.0, 1.0]], [0], process_group=object())
    with pytest.raises(ValueError, match="class indices"):
        ce.softmax_cross_entropy(torch.zeros(2), torch.ones(2) / 2, process_group=object())
