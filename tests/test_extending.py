"""A user's own terms, pseudo-labels, modules, label formats and decoders."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from helpers import (
    ARCHITECTURE,
    QUIET,
    REPOSITORY,
    TINY,
    beeps,
    fit_arguments,
    module,
    same_weights,
    write,
    write_audio,
)

from sedfbda import AdaptationModule, InputError, MeanTeacherModule, fit
from sedfbda.callbacks import PseudoLabelRefinement
from sedfbda.losses import PseudoLabels, Step, Term
from sedfbda.models import Predictions
from sedfbda.modules import build_network

EXAMPLES = REPOSITORY / "docs" / "examples"


@pytest.fixture
def adversarial(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    yield import_module("adversarial")
    sys.modules.pop("adversarial", None)


def critic_in(run):
    state = torch.load(f"{run}/adaptation/checkpoints/last.ckpt")["state_dict"]
    return {name.partition(".critic.")[2]: tensor for name, tensor in state.items() if ".critic." in name}


def test_the_adversarial_example_trains_its_critic_from_python_and_from_yaml(sedfbda, corpus, adversarial, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(corpus), str(TINY)])
    example = runpy.run_path(str(EXAMPLES / "adversarial.py"), run_name="__main__")
    configs = "--config=best.yaml", "--config=cpu.yaml", f"--config={TINY}", f"--config={EXAMPLES / 'adversarial.yaml'}"
    arguments = "fit", *configs, "--data.root", corpus, "--trainer.default_root_dir"
    sedfbda(*arguments, "yaml")
    sedfbda(*arguments, "still", "--adapt.model.learning_rate", 0)
    trained, untrained = example["adversary"].critic.state_dict(), critic_in("still")
    assert len(trained) == 4 and all((trained[name] - untrained[name]).abs().max() > 1e-3 for name in trained)
    torch.testing.assert_close(critic_in("yaml"), dict(trained), rtol=0, atol=0)
    assert same_weights("yaml/adaptation/model.safetensors", example["run"].path / "adaptation/model.safetensors")
    assert "adaptation/critic_accuracy" in next(Path("yaml/adaptation/log").rglob("metrics.csv")).read_text()

    # Its config names a class of the script's, which scoring does not need.
    checkpoint = example["run"].path / "adaptation/checkpoints/last.ckpt"
    assert "test/teacher/psds1" in sedfbda("test", "--config", example["run"].config, "--ckpt_path", checkpoint).out
    with pytest.raises(InputError, match="trained with DomainAdversary"):
        AdaptationModule.load_from_checkpoint(checkpoint)
    loaded = AdaptationModule.load_from_checkpoint(checkpoint, terms=[adversarial.DomainAdversary()])
    torch.testing.assert_close(loaded.terms[-1].critic.state_dict(), trained)


def test_the_adversarys_critic_and_the_embeddings_pull_in_opposite_directions(adversarial, run):
    torch.manual_seed(0)
    term, network = adversarial.DomainAdversary(), build_network(run)
    term.build(network)
    latent = torch.randn(4, 5, network.backbone.latent_size, requires_grad=True)
    batch = {name: {"features": torch.zeros(2)} for name in ("synthetic", "unlabeled")}

    def loss():
        return term(Step(batch, network, Predictions(latent, latent, latent)))

    for moved, direction in (([latent], 1), (list(term.parameters()), -1)):
        before = loss()
        for tensor, gradient in zip(moved, torch.autograd.grad(before, moved), strict=True):
            tensor.data -= 0.1 * gradient
        assert (loss() - before).sign() == direction


@pytest.mark.parametrize("muon_rate", [0, 0.01])
def test_a_subclasss_own_layers_are_trained(corpus, muon_rate):
    class WithCritic(MeanTeacherModule):
        def __init__(self, critic, class_weights, **settings):
            super().__init__(ARCHITECTURE, **settings)
            self.critic = critic

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.critic.weight.sum()

    own = WithCritic(torch.nn.Linear(2, 2), np.ones(5), muon_rate=muon_rate, ramp_share=0, learning_rate=0.1)
    expected = own.critic.weight.detach() - 0.1  # Adam's first step
    for folder in ("first", "second"):  # each from the same weights
        run = fit({"trainer": {"max_steps": 1, "default_root_dir": folder}}, model=own, data=module(corpus))
        torch.testing.assert_close(own.critic.weight.detach(), expected)
    assert build_network(run.path / "mean_teacher/checkpoints/last.ckpt").architecture == ARCHITECTURE


def test_own_pseudo_labels_are_refined_and_reach_the_terms(corpus, run):
    seen = []

    class Everything(PseudoLabels):
        def __call__(self, streams, student, teacher):
            return torch.ones_like(student.sed)

    class Watcher(Term):
        def forward(self, step):
            seen.append(step)

    own = AdaptationModule(run, terms=[Watcher()], pseudo_labels=Everything())
    trainer = lightning.Trainer(max_steps=1, limit_val_batches=0, callbacks=[PseudoLabelRefinement()], **QUIET)
    trainer.fit(own, module(corpus))
    weak, unlabeled = seen[0].target_labels.split([6, 12])
    assert torch.equal(weak[:, 0], seen[0].batch["weak"]["tags"]) and not weak.all() and unlabeled.all()


def test_the_architecture_pages_three_files_each_work_with_no_other_change():
    shutil.copytree(REPOSITORY / "sedfbda", "copy/sedfbda", ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copytree(REPOSITORY / "configs", "copy/sedfbda/configs")
    page = (REPOSITORY / "docs/architecture.md").read_text()
    for path, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        write(f"copy/{path}", code)
    for k in range(8):
        write_audio(f"in/{k}.wav", beeps(4, [(1, 2)], seed=k))
    for k in range(6):
        write(f"in/{k}.jsonl", '{"onset": 1.0, "offset": 2.0, "label": "Beep"}\n')
    [use_the_loss] = re.findall(r"Use it with `(.*?)`", page)
    scores = "--reference", "in", "--scores", "scores"
    commands = [
        [*fit_arguments("in", recipe="best.yaml"), "--data.steps_per_epoch", "20", *use_the_loss.split()],
        ["detect", "run", "in", "--scores", "scores"],
        ["tune", *scores, "--method", "mean", "--output", "mean.yaml"],
        ["evaluate", *scores, "--decoder", "mean.yaml", "--output", "out.json"],
    ]
    program = f"import sys; sys.path.insert(0, 'copy'); from sedfbda.cli.main import main; [*map(main, {commands})]"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert "adaptation/MeanGap" in next(Path("run/adaptation/log").rglob("metrics.csv")).read_text()
    assert "method: mean" in Path("mean.yaml").read_text()
    result = json.loads(Path("out.json").read_text())
    assert result["event_f1"] > 0.8 and result["coverage"]["scored"] == 6
