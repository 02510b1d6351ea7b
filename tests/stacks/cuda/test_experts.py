"""The exchange of tokens under --ep: compiled, in 16 bits, beside FSDP's prefetching, and with one host wait."""

import pytest

from tests.lm import test_moe
from tests.stacks.cuda.kit import NO_PTXAS, on_gpus
from tests.stacks.cuda.test_host_waits import QUIET, _waits_of_commands
from tests.stacks.cuda.test_parity import assert_follows_plain
from tests.support import layouts

pytestmark = pytest.mark.slow
SELECTIVE = "--activation-checkpointing selective"
SHARDED = [f"deepseek_v3 --ep 2 --dp-mode fsdp {SELECTIVE} --no-compile", "qwen3_moe --ep 2 --dp-mode fsdp"]
exact = layouts.matrix({4: SHARDED}, backend="cuda", env=NO_PTXAS)


def test_the_exchange_matches_the_plain_loop(exact):
    test_moe.assert_matches_plain(exact)


def test_bf16_in_the_grouped_kernel_follows_the_plain_loop(tmp_path, monkeypatch):
    """With biases and transposed stacks. Each token takes all the experts, so that rounding changes no choice."""
    changes = {"num_local_experts": 4, "num_experts_per_tok": 4, "num_hidden_layers": 2, "router_aux_loss_coef": 0.0}
    monkeypatch.setitem(layouts.FAMILIES, "biased", ("gpt_oss", layouts.FAMILIES["gpt_oss"][1] | changes))
    cases = ["biased --ep 2 --precision bf16 --no-compile", f"unrouted-mixtral --ep 2 --precision bf16 {SELECTIVE}"]
    for outcome in layouts.train_cases(tmp_path, 2, cases, "cuda", env=NO_PTXAS).values():
        assert_follows_plain(outcome, 8e-2)
        assert outcome.run_json["model"]["speed"]["grouped_experts"]


@pytest.mark.parametrize(("gpu", "precision"), [("H100", "bf16"), ("T4", "fp16")])  # A T4 loops over its experts.
def test_a_layer_makes_the_host_wait_once_a_pass(tmp_path, gpu, precision):
    case = f"gpt_oss --ep 2 --precision {precision} --no-compile"
    commands = [[*layouts.command(tmp_path, case, tmp_path / "run", "cuda"), *QUIET]]
    steps, passes, layers = 2, 2, layouts.config_of("gpt_oss").num_hidden_layers
    for (waits,) in on_gpus(_waits_of_commands, 2, commands, env=NO_PTXAS | {"NULL_GPU": gpu}, timeout=900):
        # The null GPU notes a copy to the host twice: in the copy, and where torch then waits for the stream.
        assert len(waits) == 2 * steps * passes * layers and all("on_device.cpu()" in wait for wait in waits)
