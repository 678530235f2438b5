import os
import subprocess
import sys

import ranks
import torch
from oracle import SIGNIFICANCE, Truth, p_value

from pyro_rbm import RBM, fit, log_likelihood, sample


def torchrun(*arguments):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    command = [sys.executable, *launcher, "--local-addr=127.0.0.1", ranks.__file__, *map(str, arguments)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=400)


def test_only_training_opens_a_process_group(monkeypatch):
    opened = []
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setattr(torch.distributed, "init_process_group", opened.append)
    rbm = RBM(4, 2)
    rows = sample(rbm, 10)
    log_likelihood(rbm, rows, "ais")
    assert not opened
    fit(rbm, rows, updates=1)
    assert opened


def test_two_ranks_share_the_work_and_resume_after_a_kill(tmp_path):
    source, data = ranks.problem()
    alone = RBM(8, 4)
    fit(alone, data, **ranks.OPTIONS)

    assert torchrun(tmp_path, "kill").returncode != 0
    assert [path.name for path in tmp_path.iterdir()] == ["run.safetensors"]
    finished = torchrun(tmp_path)
    assert finished.returncode == 0, finished.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert "local()" in first.pop("refusal") == second.pop("refusal")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first["resumed"], first["whole"], rtol=0, atol=0)

    together = RBM(8, 4)
    together.load_state_dict(first["whole"])
    assert log_likelihood(together, data).value > log_likelihood(alone, data).value - 0.02

    truth = Truth(source)
    assert first["z"][0] <= truth.log_partition <= first["z"][1]
    assert first["chains"].shape == (2001, 30, 8)
    for rows in (first["chains"][:, -1], first["draws"]):
        assert p_value(rows, truth.v, truth.p_v) > SIGNIFICANCE
        assert not torch.equal(rows[:1000], rows[1001:])
