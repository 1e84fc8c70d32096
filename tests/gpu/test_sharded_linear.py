"""The matmul kernels on uneven shards of the classes, in two processes."""

from gpu_rank_checks import check_rank
from processes import run_in_processes


def test_shards_give_the_result_of_one_process(device, tmp_path):
    run_in_processes(check_rank, 2, tmp_path, device)
