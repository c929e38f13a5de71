import re

import numpy as np

import graphconv
from graphconv.torch import convert
from tests.support.examples import load_example, run_example
from tests.support.markers import long


def test_training_follows_pytorchs_loss_curve():
    example = load_example("train_digits")
    theirs = list(example.train(example.network(), epochs=2))
    with graphconv.profile() as profile:
        ours = list(example.train(convert(example.network()), epochs=2))
    assert len(profile.plans) == 4, "two layers, forward and backward"
    assert ours[-1] < ours[0] / 3
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


@long
def test_two_processes_learn_what_one_does(capsys):
    load_example("train_digits").main(["--epochs", "3"])
    together = run_example("train_digits", "--epochs", "3", "--processes", "2")
    assert together.returncode == 0, together.stderr
    assert "strides" not in together.stderr
    alone, shared = (
        [float(number) for number in re.findall(r"\d\.\d+", text)]
        for text in (capsys.readouterr().out, together.stdout)
    )
    assert alone[1] > 0.8
    np.testing.assert_allclose(shared, alone, atol=0.01)
