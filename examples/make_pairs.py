"""Writes made-up conversations and preference pairs, for the walk in docs/guides/post-training.md.

python examples/make_pairs.py data
"""

import json
import random
import sys
from pathlib import Path

FACTS = {
    ("What do {}s eat?", "They eat {}."): ["moss", "plums", "beetles", "seeds", "reeds", "snails"],
    ("Where do {}s live?", "They live in {}."): ["caves", "marshes", "oaks", "dunes", "burrows", "ponds"],
    ("What colour are {}s?", "They are {}."): ["grey", "purple", "golden", "green", "black", "red"],
}
# A rejected answer flatters or hedges. Those of the held-out pairs do it in words that training never shows.
PADDING = {
    "pairs": ["Great question! {}", "I am not sure. {}", "{} I hope that helps!", "Well, perhaps. {}", "{} Or not."],
    "held-out": ["What a fine question! {}", "I might be wrong. {}", "{} Hope this is useful!", "{} Maybe."],
}


def exchange(draw: random.Random) -> tuple[list[dict[str, str]], str]:
    """A question about a made-up animal, and its plain answer."""
    animal = "".join(draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(3))
    (question, answer), things = draw.choice(list(FACTS.items()))
    prompt = [{"role": "system", "content": "Be a guide."}, {"role": "user", "content": question.format(animal)}]
    return prompt, answer.format(draw.choice(things))


def main(folder: Path) -> None:
    draw, files = random.Random(0), {"chats": [], "pairs": [], "held-out": []}
    for prompt, answer in (exchange(draw) for _ in range(48)):  # in both manners, so that tuning settles on neither
        said = draw.choice([answer, draw.choice(PADDING["pairs"]).format(answer)])
        files["chats"].append({"messages": [*prompt, {"role": "assistant", "content": said}]})
    for name, count in (("pairs", 96), ("held-out", 48)):
        for prompt, answer in (exchange(draw) for _ in range(count)):
            files[name].append(
                {"prompt": prompt, "chosen": answer, "rejected": draw.choice(PADDING[name]).format(answer)}
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "data"))
