from pathlib import Path

import numpy as np
import pytest

from graphconv.cli import jobs
from graphconv.cli.data import Operands
from graphconv.errors import ProblemError
from graphconv.kernels.common.dtypes import BFLOAT16
from graphconv.problem.arguments import parse_words
from tests.cli.test_conv import SHAPE, SMALL, W, X, Y


def operands(line):
    return Operands(parse_words(line.split()))


def test_generated_ranges_and_seeds():
    first, second = operands("conv -F 1"), operands("conv -F 4")
    assert np.array_equal(second["dy"], first["dy"])
    for name, low in (("x", 0), ("w", -0.005), ("dy", 0)):
        assert low <= first[name].min() < low + 1e-4
        assert low + 0.0099 < first[name].max() <= low + 0.01
    assert (operands("convint8")["x"].min(), operands("convint8")["x"].max()) == (-128, 127)


@pytest.mark.parametrize(
    "shape",
    [
        "-n 4 -c 1 -k 1 -H 600 -W 600",
        "-n 8 -c 1 -k 1 -H 1024 -W 1024",
        "-n 1 -c 1000000 -k 1 -H 1 -W 1",
        "-n 1 -c 1 -k 1000000 -H 1 -W 1",
    ],
)
def test_float16_results_neither_overflow_nor_vanish(shape):
    made = operands(f"convfp16 {shape} -y 1 -x 1 -I NHWC -O NHWC")
    x, dy = (made[name].astype("f8").reshape(-1, made.shapes[name][-1]) for name in ("x", "dy"))
    w = made["w"].astype("f8")[:, :, 0, 0]
    for result in (x @ w.T, dy @ w, dy.T @ x, dy.sum(0)):
        assert 8 * np.finfo(np.float16).smallest_normal < np.abs(result).max() < 65504 / 2


@pytest.mark.parametrize("shape", ["-c 1024 -k 1", "-c 1 -k 1024", "-c 1024 -k 1 -p 2 -q 2"])
def test_a_result_of_few_sums_cannot_cancel(cli, shape):
    line = f"conv -n 1 -H 1 -W 1 -y 1 -x 1 {shape} -b 1"
    made = operands(line)
    assert min(made["w"].min(), made["bias"].min()) >= 0
    assert made["w"].max() <= 0.005
    assert cli(f"{line} -F 3 -S 0 -i 1").status == 0


@pytest.mark.parametrize(
    ("sub_command", "fits", "overflows"),
    [("convfp16", 65519, 65520), ("convbfp16", 3e38, -3.4e38), ("conv", 3e38, 1e39)],
)
def test_a_file_s_finite_values_must_stay_finite(cli, sub_command, fits, overflows):
    np.save("fits.npy", np.resize([fits, np.inf, np.nan, 1e-60], X))
    assert np.isfinite(operands(f"{sub_command} {SHAPE} -d fits.npy")["x"].flat[0])
    np.save("x.npy", np.resize([1, overflows], X))
    status, _, err = cli(f"{sub_command} {SHAPE} -d x.npy")
    assert status == 2
    assert f"x.npy holds {overflows}, which does not fit" in err


def test_files_go_in_and_dumps_come_out(cli):
    np.full(X, 2, np.float32).tofile("x.bin")
    np.save("w.npy", np.asfortranarray(np.full(W, 3, ">f8")))
    np.arange(6, dtype=np.float32).tofile("b.bin")
    np.ones(Y, np.float32).tofile("dy.bin")
    assert cli(f"{SMALL} -b 1 -d x.bin -e w.npy -a b.bin -D dy.bin -o 1").status == 0
    dumps = {path.stem[5:]: np.fromfile(path, np.float32) for path in Path().glob("dump_*.bin")}
    assert [set(dumps.pop(name)) for name in ("in", "wei", "dout")] == [{2}, {3}, {1}]
    assert dumps.pop("bias").tolist() == [0, 1, 2, 3, 4, 5]
    for side in ("gpu", "cpu"):
        y = dumps.pop(f"fwd_out_{side}").reshape(Y)
        assert (y == 144 + np.arange(6).reshape(6, 1, 1)).all()
        assert dumps.pop(f"bwd_din_{side}").reshape(X)[0, 0, :3, 0].tolist() == [18, 36, 54]
        assert dumps.pop(f"bwd_dwei_{side}").tolist() == [196] * 144
        assert dumps.pop(f"bwd_db_{side}").tolist() == [98] * 6
    assert not dumps


def test_int8_has_a_float32_bias_and_result(cli):
    np.full(X, -128, np.int8).tofile("x.bin")
    np.full(W, 127, np.int8).tofile("w.bin")
    np.full(6, 5, np.float32).tofile("b.bin")
    assert cli(f"convint8 {SHAPE} -S 1000 -b 1 -d x.bin -e w.bin -a b.bin -o 1").status == 0
    assert set(np.fromfile("dump_fwd_out_gpu.bin", np.float32)) == {24 * -128 * 127 + 5}
    assert np.fromfile("dump_bias.bin", np.float32).tolist() == [5] * 6
    np.full(6, 0.5, np.float32).tofile("b.bin")
    assert "whole numbers" in cli(f"convint8 {SHAPE} -b 1 -a b.bin").err


def test_bfloat16_survives_npy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.full(X, 1.5, BFLOAT16))
    assert (operands(f"convbfp16 {SHAPE} -d x.npy")["x"] == 1.5).all()
    with pytest.raises(ProblemError, match="needs float16"):
        operands(f"convfp16 {SHAPE} -d x.npy")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("short.bin", "has 2300 bytes, but (2, 4, 9, 8) of float32 takes 2304"),
        ("long.bin", "has 2308 bytes"),
        ("missing.bin", "No such file"),
        ("nhwc.npy", "has shape (2, 9, 8, 4)"),
        ("cut.npy", "not a whole .npy"),
        ("objects.npy", "not a whole .npy"),
        ("complex.npy", "holds complex64"),
    ],
)
def test_a_bad_file_gets_one_line(cli, name, message):
    Path("short.bin").write_bytes(bytes(2300))
    Path("long.bin").write_bytes(bytes(2308))
    np.save("nhwc.npy", np.zeros((2, 9, 8, 4), np.float32))
    Path("cut.npy").write_bytes(Path("nhwc.npy").read_bytes()[:-4])
    np.save("objects.npy", np.zeros(X, object))
    np.save("complex.npy", np.zeros(X, np.complex64))
    status, out, err = cli(f"{SMALL} -F 2 -d {name}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert f"-d/--in_data {name}" in err
    assert message in err


def test_the_verification_cache_is_keyed_by_problem_and_data(cli, monkeypatch):
    reference, computed = jobs.reference, []
    monkeypatch.setattr(jobs, "reference", lambda *given: computed.append(1) or reference(*given))

    def computations(flags=""):
        computed.clear()
        status, _, err = cli(f"{SMALL} -F 1 -C kept {flags}")
        assert status == 0
        return len(computed), "damaged" in err

    assert computations() == (1, False)
    assert computations() == (0, False)
    (entry,) = Path("kept").iterdir()
    content = bytearray(entry.read_bytes())
    content[2000] ^= 0x40
    entry.write_bytes(content)
    assert computations() == (1, True)
    assert computations() == (0, False)
    np.ones(X, np.float32).tofile("x.bin")
    assert computations("-d x.bin") == (1, False)
    assert computations("-p 1") == (1, False)
    assert computations("-C x.bin/unwritable") == (1, False)
