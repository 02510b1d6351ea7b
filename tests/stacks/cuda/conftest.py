"""Under run.sh, `-m cuda` selects these tests beside the hardware tests. Elsewhere none of these is collected."""

import os
from pathlib import Path

import pytest

# Hardware tests that compile or train for minutes here. Cheaper cases in this folder cover the same ground.
SLOW_WITHOUT_HARDWARE = {
    "test_the_doctor_finds_nothing",
    "test_each_layout_matches_the_plain_loop_on_the_cpu",
    "test_ranks_that_share_a_device_match_the_plain_loop",
    "test_a_resume_in_the_native_precision_is_bit_identical",
    "test_packed_documents_in_compiled_blocks_follow_each_document_alone",
    "test_compiled_fp8_follows_bf16",
    "test_the_devices_own_kernel_follows_the_formula",
}

if "null-gpu" not in os.environ.get("LD_PRELOAD", ""):
    collect_ignore_glob = ["*"]
else:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "NULL_GPU_FORK": "1"}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(items):
        for item in items:
            if item.path.is_relative_to(Path(__file__).parents[1]):
                item.add_marker(pytest.mark.cuda)
            elif item.originalname in SLOW_WITHOUT_HARDWARE:
                item.add_marker(pytest.mark.slow)
