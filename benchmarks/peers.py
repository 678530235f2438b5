"""The peers of the speed benchmark. Each takes a case, and returns a call that does the case's work once."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_rbm import RBM, BernoulliLayer, CategoricalLayer, GaussianLayer, SpinLayer

Call = Callable[[], object]
_GRAPHED_SWEEPS = 10
_THRML_LIMIT = 2**29  # weights × chains: it gathers a copy of a layer for every unit of the other


@dataclass(frozen=True)
class Case:
    """`steps` sweeps or temperatures of the chains `v`; or one epoch on the rows `v`, by CD-`steps`."""

    rbm: RBM
    v: Tensor
    steps: int
    batch: int = 100

    @property
    def parameters(self) -> list[Tensor]:
        return [p.detach().clone() for p in (self.rbm.weight, self.rbm.visible_bias, self.rbm.hidden_bias)]


def _coins(logits: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.rand_like(logits).lt_(logits.sigmoid_()).to(dtype)  # up to twice as fast as torch.bernoulli


def _sweep(v: Tensor, w: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return _coins(torch.addmm(b, _coins(torch.addmm(c, v, w)), w.T))


def _half_precision_sweep(v: Tensor, w: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return _coins((_coins((v @ w).float() + c, v.dtype) @ w.T).float() + b, v.dtype)


def _two_limb_sweep(v: Tensor, up: Tensor, down: Tensor, b: Tensor, c: Tensor) -> Tensor:
    for limbs, bias in ((up, c), (down, b)):
        twice = torch.cat([v, v], 1)
        field = (
            torch.mm(twice, limbs, out_dtype=torch.float32) if v.is_cuda else twice.float() @ limbs.float()
        )
        v = _coins(field + bias, v.dtype)
    return v


def _repeat(sweep: Callable[..., Tensor], count: int, v: Tensor, *parameters: Tensor) -> Call:
    def call() -> None:
        state = v
        for _ in range(count):
            state = sweep(state, *parameters)

    return call


def torch_sweeps(case: Case) -> Call:
    return _repeat(_sweep, case.steps, case.v, *case.parameters)


def compiled_sweeps(case: Case, precision: str) -> Call:
    """`torch.compile` under a CUDA graph, with the widths padded for the tensor cores."""
    (w, b, c), v = case.parameters, case.v
    more_v, more_h = -len(b) % 16, -len(c) % 16
    v, w, b, c = pad(v, (0, more_v)), pad(w, (0, more_h, 0, more_v)), pad(b, (0, more_v)), pad(c, (0, more_h))
    high, low = w.half(), (w - w.half()).half()
    sweep, *arguments = {
        "float32": (_sweep, v, w),
        "fp16": (_half_precision_sweep, v.half(), high),
        "two limbs": (_two_limb_sweep, v.half(), torch.cat([high, low]), torch.cat([high.T, low.T])),
    }[precision]
    torch.compiler.reset()
    compiled = torch.compile(sweep, dynamic=False, backend="inductor" if v.is_cuda else "aot_eager")
    block = replay = _repeat(compiled, _GRAPHED_SWEEPS, *arguments, b, c)
    block()
    if v.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            block()
        replay = graph.replay
    # `block` owns the tensors that the graph reads.
    return lambda owner=block: [replay() for _ in range(case.steps // _GRAPHED_SWEEPS)]


def _on_jax(case: Case) -> list:
    import jax

    device = jax.devices("gpu" if case.v.is_cuda else "cpu")[0]
    return [jax.device_put(tensor.cpu().numpy(), device) for tensor in (case.v, *case.parameters)]


def jax_sweeps(case: Case, precision: str) -> Call:
    import jax

    @jax.jit
    def run(key, v, w, b, c):
        def sweep(x, key):
            for part, matrix, bias in zip(jax.random.split(key), (w, w.T), (c, b)):
                logits = jax.numpy.matmul(x, matrix, precision=precision) + bias
                x = jax.random.bernoulli(part, jax.nn.sigmoid(logits)).astype(x.dtype)
            return x, None

        return jax.lax.scan(sweep, v, jax.random.split(key, case.steps))[0]

    arguments = _on_jax(case)
    return lambda: run(jax.random.key(0), *arguments).block_until_ready()


def thrml_sweeps(case: Case) -> Call | None:
    import jax
    import jax.numpy as jnp
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram

    if case.rbm.weight.numel() * max(len(case.v), 1000) > _THRML_LIMIT:
        return None
    v, w, b, c = _on_jax(case)
    vs, hs = [SpinNode() for _ in b], [SpinNode() for _ in c]
    biases = jnp.concatenate([b / 2 + w.sum(1) / 4, c / 2 + w.sum(0) / 4])  # the same model, in spins
    model = IsingEBM(vs + hs, [(i, j) for i in vs for j in hs], biases, w.ravel() / 4, jnp.array(1.0))
    program = IsingSamplingProgram(model, [Block(hs), Block(vs)], [])
    schedule = SamplingSchedule(case.steps, 1, 1)

    def chain(key, start):
        return sample_states(key, program, schedule, [jnp.zeros(len(c), bool), start], [], [Block(vs)])

    run, keys = jax.jit(jax.vmap(chain)), jax.random.split(jax.random.key(0), len(v))
    return lambda: jax.block_until_ready(run(keys, v > 0))


def _rbms_model(case: Case):
    from rbms.bernoulli_bernoulli.classes import BBRBM
    from rbms.bernoulli_gaussian.classes import BGRBM
    from rbms.ising_ising.classes import IIRBM
    from rbms.potts_bernoulli.classes import PBRBM

    (w, b, c), visible = case.parameters, case.rbm.visible
    if isinstance(visible, CategoricalLayer):
        return PBRBM(w.view(visible.size, -1, len(c)), b.view(visible.size, -1), c)
    kind = {
        (BernoulliLayer, BernoulliLayer): BBRBM,
        (BernoulliLayer, GaussianLayer): BGRBM,
        (SpinLayer, SpinLayer): IIRBM,
    }.get((type(visible), type(case.rbm.hidden)))
    return kind and kind(w, b, c)


def rbms_sweeps(case: Case) -> Call | None:
    if (model := _rbms_model(case)) is None:
        return None
    chains = model.init_chains(len(case.v), start_v=case.v)
    return lambda: model.sample_state(chains, case.steps)


def rbms_annealing(case: Case) -> Call:
    from rbms.partition_function.ais import compute_partition_function_ais

    model = _rbms_model(case)
    return lambda: compute_partition_function_ais(len(case.v), case.steps + 1, model)


def rbms_epoch(case: Case) -> Call:
    """The updates of its training loop, without that loop's logging and checkpoints."""
    model = _rbms_model(case)
    model.init_grad()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, maximize=True)

    def epoch() -> None:
        for rows in case.v.split(case.batch):
            data = model.init_chains(len(rows), start_v=rows)
            model.compute_gradient(data, model.sample_state(data, case.steps))
            optimizer.step()

    return epoch


def _learnergy_model(case: Case):
    from learnergy.models.bernoulli import RBM as Learnergy

    logging.disable(logging.INFO)
    model = Learnergy(*case.rbm.weight.shape, steps=case.steps, use_gpu=case.v.is_cuda)
    for parameter, value in zip((model.W, model.a, model.b), case.parameters):
        parameter.data.copy_(value)
    return model


def learnergy_sweeps(case: Case) -> Call:
    model = _learnergy_model(case)
    return torch.no_grad()(lambda: model.gibbs_sampling(case.v))


def learnergy_epoch(case: Case) -> Call:
    model, rows = _learnergy_model(case), torch.utils.data.TensorDataset(case.v, case.v[:, 0])
    return lambda: model.fit(rows, case.batch, 1)


def torch_epoch(case: Case) -> Call:
    """Textbook CD-k with plain gradient steps."""
    w, b, c = case.parameters
    rate = 0.01 / case.batch

    def epoch() -> None:
        for data in case.v[torch.randperm(len(case.v), device=w.device)].split(case.batch):
            v = data
            for _ in range(case.steps):
                v = _sweep(v, w, b, c)
            up, down = torch.addmm(c, data, w).sigmoid(), torch.addmm(c, v, w).sigmoid()
            w.addmm_(data.T, up, alpha=rate).addmm_(v.T, down, alpha=-rate)
            b.add_((data - v).sum(0), alpha=rate)
            c.add_((up - down).sum(0), alpha=rate)

    return epoch


def _sklearn_model(case: Case):
    from sklearn.neural_network import BernoulliRBM

    w, b, c = (p.cpu().numpy() for p in case.parameters)
    model = BernoulliRBM(len(c), batch_size=case.batch, n_iter=1, random_state=0)
    model.components_, model.intercept_visible_, model.intercept_hidden_ = w.T.copy(), b, c
    return model


def sklearn_sweeps(case: Case) -> Call:
    return _repeat(_sklearn_model(case).gibbs, case.steps, case.v.cpu().numpy())


def sklearn_epoch(case: Case) -> Call | None:
    """It makes one sweep an update, and no more."""
    model, rows = _sklearn_model(case), case.v.cpu().numpy()
    return (lambda: model.fit(rows)) if case.steps == 1 else None


def _hidden_states(case: Case) -> Tensor:
    units = torch.arange(case.rbm.hidden.size, device=case.v.device)
    return (torch.arange(2 ** len(units), device=units.device)[:, None] >> units & 1).float()


def torch_enumeration(case: Case) -> Call:
    (w, b, c), states = case.parameters, _hidden_states(case)
    softplus = torch.nn.functional.softplus
    return lambda: torch.cat(
        [h @ c + softplus(torch.addmm(b, h, w.T)).sum(1) for h in states.split(512)]
    ).logsumexp(0)


def rbms_enumeration(case: Case) -> Call:
    from rbms.partition_function.exact import compute_partition_function_rbm

    model, states = _rbms_model(case), _hidden_states(case)
    return lambda: [compute_partition_function_rbm(model, part) for part in states.split(4096)]
