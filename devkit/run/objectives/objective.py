"""What a recipe's objective asks of its run, and which settings and checkpoints can serve it."""

from dataclasses import dataclass

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.urls import shown
from devkit.data.own_dataset import Dataset
from devkit.loop.checkpoint.manifest import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Objective:
    pairs: bool = False  # whether each row of the data is a preference pair
    teacher: str | None = None
    dataset: Dataset | None = None  # in place of --data
    val_dataset: Dataset | None = None

    def check_settings(self, settings: Settings) -> None:
        if self.dataset is None and self.val_dataset is not None:
            raise Refusal("val_dataset= validates a dataset of your own. Give dataset= too, or use --val-data.")
        if self.dataset is not None and self.pairs:
            raise Refusal("pairs=True reads --data, and not a dataset of your own. Write the pairs to a JSON file.")
        if self.dataset is not None and (settings.data or settings.mix or settings.val_data or settings.val_fraction):
            raise Refusal("This recipe brings its own dataset. Drop --data, --mix, --val-data and --val-fraction.")
        if settings.stream and (self.pairs or self.dataset is not None):
            cause = "scores all its pairs before the first step" if self.pairs else "brings its own dataset"
            raise Refusal(f"This recipe {cause}. Drop --stream.")
        lacks_data = self.dataset is None and not (settings.data or settings.mix)
        if (self.pairs or self.teacher is not None) and (
            lacks_data or (settings.model == "tiny" and settings.pretrained)
        ):
            fresh = " For a student with fresh weights, add --no-pretrained, and give the teacher as --tokenizer."
            raise Refusal(
                "This recipe needs a model and data. Give --model HUB_ID|FOLDER and --data FILE."
                + fresh * (not self.pairs)
            )
        if self.teacher == "":
            raise Refusal("--teacher is empty. Give a Hub id or a folder.")
        has_column = settings.text_column or any(source.text_column for source in settings.mix)
        for is_given, flag, cause in (
            (has_column, "--text-column", "are found by their columns' names"),
            (settings.train_on != "answers", "--train-on", "are compared by their answers"),
            (settings.z_loss, "--z-loss", "give some tokens negative weights, which would reverse a z-loss"),
            (settings.graphs, "--graphs", "differ in number between micro-batches, which a replay cannot follow"),
        ):
            if self.pairs and is_given:
                raise Refusal(f"Preference pairs {cause}. Drop {flag}.")

    def check_start(self, start: Checkpoint, is_new_branch: bool) -> None:
        """Refuses a checkpoint that was trained on another objective. A branch may change it, but not to pairs."""
        path, had_pairs = shown(start.path), bool(start.manifest["data"].get("pairs"))
        if self.pairs and not had_pairs:
            raise Refusal(
                f"{path} was not trained on preference pairs, so their reference would not be the model that it holds. "
                "Give that run's model folder as --model, with another --out and no --resume."
            )
        for had, has, what in (
            (had_pairs, self.pairs, "preference pairs"),
            ("teacher" in start.manifest["model"], bool(self.teacher), "a teacher"),
        ):
            if had != has and not is_new_branch:
                raise Refusal(
                    f"{path} was trained {'with' if had else 'without'} {what}, unlike this recipe. Go on with the "
                    "command that began it, or give another --out."
                )
