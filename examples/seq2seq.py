"""Fine-tunes a transformers encoder-decoder on pairs of texts, and scores it with `generate`, also under FSDP.

python examples/seq2seq.py --spawn 2
python examples/seq2seq.py --model google-t5/t5-small --data pairs.jsonl --lr 3e-4 --dp-mode fsdp --spawn 2

Each line of --data has a "source" and a "target". With no --model and --data, a tiny T5 learns to name digits.
The comments give the plain PyTorch form of each line that differs from it.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from torch.utils.data import random_split

import devkit

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def read_pairs(path: Path | None) -> list[dict[str, str]]:
    if path:
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    return [{"source": str(number), "target": DIGITS[number % 10]} for number in range(200)]


def load_model(name: str | None) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    if name:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
        return model.train(), transformers.AutoTokenizer.from_pretrained(name)
    sizes = {"vocab_size": 384, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config), transformers.ByT5Tokenizer()


def main(rt: devkit.Runtime, flags: argparse.Namespace) -> None:
    net, tokenizer = load_model(flags.model)
    rows = [tokenizer(pair["source"], text_target=pair["target"], truncation=True) for pair in read_pairs(flags.data)]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    model = rt.prepare(net, dp_mode=flags.dp_mode)  # net.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr)
    training, validation = (rt.loader(part, 16, collate_fn=collate) for part in random_split(rows, [0.9, 0.1]))
    for epoch in range(1, flags.epochs + 1):
        model.train()
        for batch in training:
            with rt.autocast():
                loss = model(**batch).loss
            rt.backward(loss)  # loss.backward()
            rt.step(optimizer, clip_norm=1.0)  # clip_grad_norm_(...); optimizer.step(); optimizer.zero_grad()
            batch_loss = rt.mean(loss)  # loss
        model.eval()
        hits = []
        with torch.no_grad():
            for batch in validation:
                labels = batch.pop("labels").clamp(min=tokenizer.pad_token_id)
                outputs = net.generate(**batch, max_new_tokens=flags.max_new_tokens)
                for pair in zip(outputs, labels, strict=True):
                    answer, wanted = tokenizer.batch_decode(pair, skip_special_tokens=True)
                    hits.append(answer == wanted)
        hits = rt.gather_rows(hits)  # hits
        rt.print(f"epoch {epoch}  loss {batch_loss:.4f}  exact answers {sum(hits)} of {len(hits)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a folder, or a name on the Hub")
    parser.add_argument("--data", type=Path)
    for name, default in {"epochs": 10, "lr": 1e-2, "max-new-tokens": 16, "dp-mode": "ddp"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--spawn", type=int)
    flags = parser.parse_args()
    devkit.launch(main, flags, backend=flags.backend, precision=flags.precision, spawn=flags.spawn)
