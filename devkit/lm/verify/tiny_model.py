"""A tiny copy of a model, whole and as transformers runs it: what a plan is held to."""

import copy
import itertools
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from transformers import PretrainedConfig, PreTrainedModel

from devkit.core.errors import Refusal, summarise
from devkit.core.seeds import derive_seed
from devkit.lm.plans.plan import from_transformers
from devkit.lm.verify.compare import PassResult
from devkit.lm.verify.tiny_config import Target, tiny_configs
from devkit.models.config.architecture import auto_class
from devkit.models.config.size import count_parameters
from devkit.models.weights.build import empty_model

_MOST_PARAMETERS = 100_000_000


class NoTinyModel(Exception):
    """No tiny copy of the model could be built and run."""


@dataclass(frozen=True)
class Probe:
    """Two rows of made-up tokens, and what the whole model makes of them."""

    tokens: torch.Tensor
    targets: torch.Tensor
    documents: torch.Tensor | None  # each token's position in its document
    logits: torch.Tensor
    result: PassResult  # the mean loss, and the gradients under devkit's names


class TinyModel:
    """A tiny copy of a model, with its reference results. It draws from the host's generator: keep its state."""

    def __init__(
        self,
        config: PretrainedConfig,
        target: Target,
        device: torch.device,
        has_documents: bool,
        trust_remote_code: bool,
    ) -> None:
        self._target, self._device, self._has_documents = target, device, has_documents
        failures = []
        for make in tiny_configs(config, target):
            try:
                with warnings.catch_warnings(action="ignore"):
                    self.config = make()
                    self.model = _build(self.config, trust_remote_code).to(device)
                    self.first_probe = self.probe(0)
                return
            except Exception as error:  # Each architecture objects in its own way.
                failures.append(str(error) if isinstance(error, Refusal | NoTinyModel) else summarise(error))
        raise NoTinyModel(failures[0].rstrip("."))

    def weights(self) -> dict[str, torch.Tensor]:
        return from_transformers(self.config, self.model.state_dict())

    def probe(self, number: int) -> Probe:
        length, generator = self._target.length, torch.Generator().manual_seed(number)
        tokens, targets = torch.randint(self._target.ordinary_tokens, (2, 2, length), generator=generator).to(
            self._device
        )
        tokens[1, 0] = tokens[0, 0]  # A causal model gives both the same first logits.
        documents = None
        if self._has_documents:  # Each runs alone: a short one, and others that cross windows and the row's middle.
            bounds = [(0, 3, length), (0, length // 2 + 3, length)]
            spans = [(row, *span) for row in (0, 1) for span in itertools.pairwise(bounds[row])]
            pieces = [self._logits(tokens[row : row + 1, start:stop])[0] for row, start, stop in spans]
            logits = torch.cat(pieces).unflatten(0, (2, length))
            documents = torch.cat([torch.arange(len(piece)) for piece in pieces]).view(2, length).to(self._device)
        else:
            logits = self._logits(tokens)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True, materialize_grads=True)
        if not torch.stack([gradient.abs().sum() for gradient in found]).sum().isfinite():
            raise NoTinyModel("its gradients are not finite")
        gradients = from_transformers(self.config, dict(zip(weights, found, strict=True)))
        return Probe(tokens, targets, documents, logits.detach(), PassResult(loss.detach(), gradients))

    def _logits(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


@torch.no_grad()
def _build(config: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    if (count := count_parameters(empty_model(config, trust_remote_code))) > _MOST_PARAMETERS:
        raise NoTinyModel(f"it still has {count:,} parameters")
    torch.default_generator.manual_seed(0)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code, **eager}
    model = auto_class(config).from_config(copy.deepcopy(config), **options)
    # Fresh norms are all ones, biases and some whole layers zeros, and scores nearly equal: each would hide a mistake.
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(derive_seed(name)))
        if weight.dim() >= 2 and "norm" not in name.lower():
            weight.copy_(noise * weight.size(-1) ** -0.5)
        else:
            weight.add_(noise * 0.2)
    return model.eval()  # without dropout
