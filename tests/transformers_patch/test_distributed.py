import pytest
from processes import run_in_processes
from transformers_patch.rank_checks import check_rank


@pytest.mark.parametrize("world_size", [2, 3])
def test_ddp_and_fsdp_match_single_process_training(world_size, tmp_path):
    run_in_processes(check_rank, world_size, tmp_path, tmp_path)
