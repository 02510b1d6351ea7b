"""`rt.loader` gives the same batches on any ranks, counts no sample twice, and finds its place at a resume."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import devkit
from devkit.core.seeds import derive_seed
from tests.loop.test_loop import series
from tests.support import harness


class Augmented(data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


class Stream(data.IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for index in random.sample(range(9), 9 - self.epoch):
            yield Augmented()[index]


class Buckets:
    """Its epochs differ in their number of batches."""

    def __iter__(self):
        order = torch.randperm(9)
        return iter([part.tolist() for part in order.split(random.choice([2, 3, 5]))])


def _mix_up(samples):
    batch = torch.stack(samples)
    return batch + random.random() * batch[torch.randperm(len(batch))] + torch.rand_like(batch)


def _weighted():
    return data.WeightedRandomSampler(torch.arange(1.0, 10), 9, generator=torch.Generator().manual_seed(5))


LOADERS = {
    "augmentation": lambda rt, **options: rt.loader(Augmented(), 4, **options),
    "random collate": lambda rt, **options: rt.loader(Augmented(), 4, collate_fn=_mix_up, **options),
    "sampler": lambda rt, **options: rt.loader(Augmented(), 4, sampler=_weighted(), **options),
    "batch sampler": lambda rt, **options: rt.loader(Augmented(), batch_sampler=Buckets(), **options),
    "stream": lambda rt, **options: rt.loader(Stream(), 4, collate_fn=_mix_up, **options),
}


def _in_a_loop(rt, folder, loader, steps):
    with devkit.Loop(rt, folder, state={}, steps=steps) as loop:
        return [(rt.gather_rows(batch), loop.report(loss=0.0))[0] for batch in loop.batches(loader)]


def _read_in_every_way(rt, folder, build):
    def three_epochs(loader):
        return [rt.gather_rows(batch) for _ in range(3) for batch in loader][:6]

    resumed = [batch for steps in (2, 5, 6) for batch in _in_a_loop(rt, folder, build(rt), steps)]
    return three_epochs(build(rt)), resumed, [rt.gather_rows(batch) for batch in build(rt, num_workers=2)]


def _classifier():
    torch.manual_seed(0)
    return nn.Linear(4, 3), torch.randn(9, 2, 2), torch.randint(3, (9,))


def _count(rt, folder, dp_mode):
    net, inputs, targets = _classifier()
    model, loader = rt.prepare(net, dp_mode=dp_mode), rt.loader(data.TensorDataset(inputs, targets), 8, shuffle=False)

    def one_pass():
        hits, rows, inside, loss, predictions = 0, 0, 0, 0.0, []
        for x, y in loader:
            logits = model(x.view(len(x), -1))
            predictions.append(logits.argmax(1))
            hits, rows, inside = hits + (predictions[-1] == y).sum(), rows + len(y), inside + rt.sum(len(y))
            loss += F.mse_loss(logits, F.one_hot(y, 3).float()).item() * len(y)
        return int(rt.sum(hits)), int(rt.sum(rows)), int(inside), rt.gather_rows(torch.cat(predictions)), loss / rows

    with devkit.Loop(rt, folder, state={}, steps=1, validate=lambda: one_pass()[-1]) as loop:
        for _ in loop.batches():
            loop.report(loss=0.0)
    with torch.no_grad():
        passes, rnn = [one_pass()[:4]], rt.prepare(nn.LSTM(2, 5, batch_first=True))
        seen = torch.cat([x[:, 0, 0] + 0 * rnn(x)[1][0][-1][:, 0] for x, _ in loader])
        torch.testing.assert_close(rt.mean(seen.mean()), inputs[:, 0, 0].mean())
    passes.append(one_pass()[:4])
    trained, labels = 0, []
    for x, y in loader:
        rt.backward(F.cross_entropy(model(x.flatten(1)), y))
        trained, labels = trained + int(rt.sum(len(y))), labels + y.tolist()
        assert rt.gather_rows(labels) == targets[:trained].tolist()
    return passes, trained, rt.gather_rows(labels)


def _gradients(model):
    return [getattr(weight.grad, "full_tensor", weight.grad.clone)() for weight in model.parameters()]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = _classifier()[0]

    def forward(self, inputs, targets):
        logits = self.layer(inputs.view(len(inputs), -1))
        return F.cross_entropy(logits, targets) + logits.square().mean()


def _running_totals(rt, folder, dp_mode):
    """Every second batch has one row, and the second launch begins with one."""
    model, dataset = rt.prepare(Classifier(), dp_mode=dp_mode), data.TensorDataset(*_classifier()[1:])
    totals, found = {"seen": 0}, []
    for steps in (1, 4):
        with devkit.Loop(rt, folder, state={"totals": totals}, steps=steps) as loop:
            for inputs, targets in loop.batches(rt.loader(dataset, 8, shuffle=False)):
                rt.backward(loss := model(inputs, targets))
                totals["seen"] += len(inputs)
                found.append((int(rt.sum(totals["seen"])), rt.mean(loss), _gradients(model)))
                model.zero_grad()
                loop.report(loss=loss)
    return found


def _two_loaders(rt, model, loss):
    """Their batches have 7 and 6 rows, of which the ranks have other shares."""
    _, inputs, targets = _classifier()
    first, second = (rt.loader(data.TensorDataset(inputs[:n].flatten(1), targets[:n]), n) for n in (7, 6))
    for (x, y), (other_x, other_y) in zip(first, second, strict=True):
        logits, other_logits = model(torch.cat([x, other_x])).split([len(x), len(other_x)])
        rt.backward(loss(logits, y) + F.cross_entropy(other_logits, other_y))
    return _gradients(model)


def _ambiguous(rt, folder):
    """The message for each program whose numbers could be of other rows than devkit weighs by."""
    weight, numbers = torch.ones((), requires_grad=True), torch.arange(13.0)

    def train(batches):
        for batch in batches:
            rt.backward((weight * batch).mean())

    def local_mean(size):
        return torch.cat(list(rt.loader(numbers[:size], 6))).mean()

    def in_a_loop(name, source=None, **options):
        with devkit.Loop(rt, folder / name, state={}, steps=2, **options) as loop:
            for _ in loop.batches(source):
                loop.report(loss=0.0)

    def total_of_training():
        seen = 0
        for batch in rt.loader(numbers, 6):
            train([batch])
            seen += len(batch)
        with torch.no_grad():
            local_mean(12)
        return rt.sum(seen)

    def total_of_validation():
        train(rt.loader(numbers, 6))
        return validate()

    @torch.no_grad()
    def validate():
        return rt.sum(sum(map(len, rt.loader(numbers, 6))))

    def mean_after_validation(number):
        train(rt.loader(numbers[:11], 6))
        validate()
        return rt.mean(number)

    def mean_after_a_loops_validation():
        with devkit.Loop(rt, folder / "after", state={}, steps=1, validate=lambda: local_mean(12)) as loop:
            for batch in loop.batches(rt.loader(numbers, 5, shuffle=False)):
                loop.report(loss=0.0)
                loop.end_step()
                return rt.mean(batch.mean()).item()

    programs = {
        "mean of training": lambda: mean_after_validation(float(rt.rank)),
        "mean of an agreed number": lambda: mean_after_validation(0.5),
        "mean after a loop's validation": mean_after_a_loops_validation,
        "total of training": total_of_training,
        "total of validation": total_of_validation,
        "two loaders": lambda: _two_loaders(rt, nn.Linear(4, 3), lambda logits, _: logits.mean()),
        "cycle": lambda: train(itertools.islice(itertools.cycle(rt.loader(numbers[:11], 6)), 4)),
        "list": lambda: train(list(rt.loader(numbers[:11], 6))),
        "prefetched": lambda: train(first for first, _ in itertools.pairwise(rt.loader(numbers, 6))),
        "even cycle": lambda: train(itertools.islice(itertools.cycle(rt.loader(numbers[:12], 6)), 4)),
        "read ahead": lambda: in_a_loop("ahead", lambda step: rt.loader(numbers[:11], 6)),
        "means of two passes": lambda: [rt.mean(each) for each in (local_mean(11), local_mean(12))],
        "a mean after each pass": lambda: [rt.mean(local_mean(size)).item() for size in (11, 12)],
        "two validations": lambda: in_a_loop("two", validate=lambda: {"a": local_mean(11), "b": local_mean(12)}),
    }
    found = {}
    for name, program in programs.items():
        rt = devkit.Runtime(rt.job, precision="fp32")
        try:
            found[name] = program()
        except devkit.Refusal as refusal:
            found[name] = str(refusal)
    return found


def _split_late(rt):
    torch.manual_seed(3)
    rt.prepare(nn.Linear(1, 1))
    splits = data.random_split(torch.arange(40), [30, 10])
    random.shuffle(files := list(range(12)))
    rt.loader(splits[0], 4)
    assert rt.gather(splits[1].indices) == [splits[1].indices] * rt.world_size
    datasets = (data.ConcatDataset([splits[0]]), splits[1], files, np.random.permutation(7).tolist())
    return [torch.cat([rt.gather_rows(batch) for batch in rt.loader(each, 4, shuffle=False)]) for each in datasets]


class OwnGenerator(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index, np.random.default_rng().random()


def _refusals(rt):
    rank, ranks, numbers = rt.rank, rt.world_size, torch.arange(12)
    rt.loader(OwnGenerator(), 4)
    attempts = {
        "size differs": lambda: rt.loader(numbers[rank:], 4),
        "Sample 0 of the dataset differs": lambda: rt.loader(data.TensorDataset(numbers + rank), 4),
        "indices differ": lambda: rt.loader(data.Subset(numbers, list(range(rank, 12, ranks))), 4),
        "first batch differs": lambda: list(rt.loader(numbers, 4, sampler=data.DistributedSampler(numbers))),
        "at different batches": lambda: _train_after_a_peek(rt, rt.loader(numbers, 4)),
        "sets the order": lambda: rt.loader(numbers, 4, sampler=range(3), shuffle=True),
        "no row for each sample": lambda: list(rt.loader([torch.ones(5)] * 6, 6, collate_fn=_pack_at_random)),
    }
    for message, attempt in attempts.items() if ranks > 1 else ():
        with pytest.raises(devkit.Refusal, match=message):
            attempt()


def _train_after_a_peek(rt, loader):
    if rt.is_main:
        next(iter(loader))
    for batch in loader:
        rt.backward(batch.float().requires_grad_().mean())


def _pack_at_random(samples):
    return torch.cat(samples) * random.random()


def _own_draws(rt, folder):
    random.shuffle(list(range(2000)))
    np.random.randn(1001)
    with devkit.Loop(rt, folder, state={}, steps=1) as loop:
        for _ in loop.batches():
            loop.report(loss=0.0)
    return random.random(), np.random.rand()


def _run_all(rt, folder):
    found = {"own draws": _own_draws(rt, folder / "own")}
    found["split"] = _split_late(rt := devkit.Runtime(rt.job, precision="fp32"))
    found |= {name: _read_in_every_way(rt, folder / name, build) for name, build in LOADERS.items()}
    _refusals(rt)
    found |= {mode: _count(rt, folder / mode, mode) for mode in ("ddp", "fsdp")}
    found["totals"] = [_running_totals(rt, folder / f"totals-{mode}", mode) for mode in ("ddp", "fsdp")]
    found["two loaders"] = _two_loaders(rt, rt.prepare(_classifier()[0]), F.cross_entropy)
    return found | {"ambiguous": _ambiguous(rt, folder)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {ranks: tmp_path_factory.mktemp("batches") for ranks in (1, 2, 3)}
    return {
        ranks: (folder, harness.run_ranks(_run_all, ranks, folder, precision="fp32", threads=1))
        for ranks, folder in folders.items()
    }


def _every_rank(runs):
    return [found for _, ranks in runs.values() for found in ranks]


@pytest.mark.parametrize("name", LOADERS)
def test_batches_depend_on_neither_ranks_nor_workers_nor_resumes(runs, name):
    expected = runs[1][1][0][name][0]
    assert len(expected) == 6 and len(torch.cat(expected)[:, 1].unique()) == sum(map(len, expected))
    for plain, resumed, with_workers in (found[name] for found in _every_rank(runs)):
        torch.testing.assert_close([plain, resumed], [expected] * 2, rtol=0, atol=0)
        torch.testing.assert_close(with_workers, expected[: len(with_workers)], rtol=0, atol=0)


def test_a_sampler_gives_the_indices_that_it_gives_torchs_loader(runs):
    loader = data.DataLoader(range(9), 4, sampler=_weighted())
    expected = [batch.tolist() for batch in itertools.chain(loader, loader)]
    assert [batch[:, 0].tolist() for batch in runs[3][1][0]["sampler"][0]] == expected


@pytest.mark.parametrize("dp_mode", ["ddp", "fsdp"])
def test_no_sample_counts_twice(runs, dp_mode):
    model, inputs, targets = _classifier()
    logits = model(inputs.flatten(1))
    one_pass = int((logits.argmax(1) == targets).sum()), 9, 9, logits.argmax(1)
    for found in _every_rank(runs):
        torch.testing.assert_close(found[dp_mode], ([one_pass] * 2, 9, targets.tolist()))
    for folder, _ in runs.values():
        assert series(folder / dp_mode, "val_loss") == pytest.approx([F.mse_loss(logits, F.one_hot(targets)).item()])


def test_a_running_total_counts_each_sample_once_across_a_resume(runs):
    model, (_, inputs, targets), expected = Classifier(), _classifier(), []
    for seen, rows in zip((8, 9, 17, 18), [slice(8), slice(8, 9)] * 2, strict=True):
        (loss := model(inputs[rows], targets[rows])).backward()
        expected.append((seen, loss.detach(), _gradients(model)))
        model.zero_grad()
    for found in _every_rank(runs):
        torch.testing.assert_close(found["totals"], [expected] * 2)


def test_cross_entropies_of_two_loaders_are_each_their_whole_batchs(runs):
    model, inputs, targets = _classifier()
    sum(F.cross_entropy(model(inputs[:size].flatten(1)), targets[:size]) for size in (7, 6)).backward()
    for found in _every_rank(runs):
        torch.testing.assert_close(found["two loaders"], _gradients(model))


def test_a_number_that_may_be_of_other_rows_is_refused(runs):
    causes = {
        "total of training": "filler row",
        "two loaders": "two loaders",
        "cycle": "itertools.cycle",
        "list": "itertools.cycle",
        "prefetched": "fewer rows",
        "read ahead": "a step ahead",
        "means of two passes": "Several passes",
        "two validations": "Several passes",
        "mean of training": "Several passes",
    }
    for ranks, (_, results) in runs.items():
        for found in (each["ambiguous"] for each in results):
            refused = {name: each for name, each in found.items() if isinstance(each, str)}
            assert refused.keys() == (causes.keys() if ranks > 1 else set())
            assert all(causes[name] in message for name, message in refused.items()), refused
            assert found["total of validation"] == 13 and found["a mean after each pass"] == pytest.approx([5, 5.5])
            assert found["mean after a loop's validation"] == pytest.approx(2)
            assert found["mean of an agreed number"] == 0.5


def test_a_split_after_prepare_is_that_of_one_process(runs):
    torch.manual_seed(3)
    nn.Linear(1, 1)
    expected = [torch.tensor(split.indices) for split in data.random_split(range(40), [30, 10])]
    random.Random(seed := derive_seed(0, "host")).shuffle(files := list(range(12)))
    expected += [torch.tensor(files), torch.tensor(np.random.RandomState(seed % 2**32).permutation(7))]
    for found in _every_rank(runs):
        torch.testing.assert_close(found["split"], expected)


def test_a_loop_that_draws_its_own_batches_has_a_stream_for_each_rank(runs):
    assert len({number for found in runs[3][1] for number in found["own draws"]}) == 6
