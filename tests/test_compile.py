"""--compile, with the real compiler, against the plain loop."""

import layouts

outcome = layouts.matrix(
    {
        2: ["llama --compile --activation-checkpointing", "gpt2 --compile --pp 2"],
        4: ["llama --compile --tp 2 --cp 2 --dp-mode fsdp"],
    }
)


def test_it_matches_the_plain_loop(outcome):
    layouts.assert_matches_plain(outcome)
