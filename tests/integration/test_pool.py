"""Reuse, eviction, windows, offload, drafts and graphs in real workers, against transformers."""

import pytest

from disagg.engine.options import Options
from disagg.engine.sampling import Sampling
from disagg.engine.sizing import Sizing
from disagg.errors import DisaggError
from disagg.models.source import open_model
from tests import checkpoints
from tests.integration import patched, spoil
from transceiver import Layout

pytestmark = pytest.mark.workers
GPU = pytest.mark.gpu


def hits(answer):
    return answer.prefill.cached_tokens, answer.transfer.kept_tokens


def tight_pool(workers, folder, layouts, requests=2, **options):
    """Room for about that many requests of 100 tokens."""
    spec, sizes = open_model(str(folder), "cpu", workers.dtype).spec, []
    for role, layout in zip(("context", "generation"), layouts, strict=True):
        sizing = Sizing(spec, Layout.parse(layout), role, Options(**options), 0)
        sizes.append(
            max(sizing.least_bytes(), sizing._nbytes([requests * count for count in sizing.allocators[0].need(110)]))
        )
    return max(sizes)


def guessing(answer, wrong):
    """A label from which `patched` drafts that answer, with mistakes at those positions."""
    return "guess " + ",".join(str((token.id + (n in wrong)) % 211) for n, token in enumerate(answer.tokens))


@pytest.mark.parametrize("name", ["nemotron-moe", "qwen3-next"])
def test_a_hit_resumes_from_the_true_state_and_only_missing_kv_travels(workers, checkpoint, name):
    options = {"chunk_tokens": 21, "snapshot_interval": 64}
    with workers.start_for_both_routes(checkpoint(name), "pp=2", "tp=2", spoil.run_in_nan, **options) as pair:
        for _ in pair.each_route():
            stem = workers.prompt(97)

            def run(prompt, salt="a"):
                return hits(workers.check(pair, prompt, salt=salt))

            assert [run(stem), run(stem)] == [(0, 0), (96, 96)]
            assert run(stem + workers.prompt(30, 1)) == (96, 96)
            assert run(stem[:70] + workers.prompt(30, 2)) == (64, 64)
            # A chunk ended at token 21 and at 42, inside blocks. No state from there may pass for one at 32 or 48.
            assert [run(stem[:48] + workers.prompt(9, seed)) for seed in (3, 4)] == [(0, 48), (48, 48)]
            assert run(stem[:96]) == (64, 96)
            assert run(stem, salt="b") == (0, 0)


@pytest.mark.parametrize("name", ["llama", "mistral", pytest.param("ministral", marks=GPU)])
def test_attention_alone_reuses_and_slides(workers, checkpoint, name):
    with workers.start_for_both_routes(checkpoint(name), "tp=2", "pp=2", spoil.run_in_nan, chunk_tokens=50) as pair:
        for _ in pair.each_route():
            stem = workers.prompt(160)
            assert hits(workers.check(pair, stem, 60, salt="a")) == (0, 0)
            assert hits(workers.check(pair, stem, salt="a")) == (144, 160)
            assert hits(workers.check(pair, stem + workers.prompt(7, 1), salt="a")) == (160, 160)
            assert hits(workers.check(pair, stem[:70] + workers.prompt(7, 2), salt="a"))[0] == 64


def test_a_window_lets_a_prompt_be_longer_than_the_pool(workers, checkpoint):
    folder = checkpoint("mistral")
    per_token = open_model(str(folder), "cpu", workers.dtype).spec.kv_bytes_per_token
    with workers.start(folder, "tp=1", "tp=1", pool_bytes=160 * per_token, chunk_tokens=32, max_batch_size=1) as pair:
        answer = workers.check(pair, workers.prompt(300), 200)
        assert answer.transfer.flows[0].kv_bytes == 24 * per_token


@pytest.mark.parametrize("host", [0, pytest.param(1 << 24, marks=GPU)])
def test_evicted_prefixes_come_back_from_the_host_or_are_recomputed(workers, checkpoint, host):
    folder, layouts = checkpoint("nemotron-dense"), ("pp=2", "layers=2+5")
    options = {"max_batch_size": 1, "host_pool_bytes": host, "snapshot_interval": 1000}
    with workers.start_for_both_routes(
        folder, *layouts, pool_bytes=tight_pool(workers, folder, layouts, **options), **options
    ) as pair:
        for _ in pair.each_route():
            prompts = [workers.prompt(100, seed) for seed in range(8)]
            assert [hits(workers.check(pair, prompt, salt="a")) for prompt in prompts] == [(0, 0)] * 8
            assert hits(workers.check(pair, prompts[0], salt="a")) == ((96, 96) if host else (0, 0))


@pytest.mark.parametrize("generation", ["pp=2", "tp=2"])
@pytest.mark.parametrize("name", ["nemotron-moe", "qwen3-next", "ministral"])
def test_drafts_are_accepted_as_far_as_they_are_right(workers, checkpoint, name, generation):
    with workers.start(checkpoint(name), "tp=1", generation, patched.run, draft_tokens=3) as pair:
        prompt = workers.prompt(29)
        plain = workers.check(pair, prompt, 40)
        drafted = workers.check(pair, prompt, 40, label=guessing(plain, wrong={1, 3, 6, 10, 19, 20}))
        assert 20 <= sum(token.drafted for token in drafted.tokens) < 30 or workers.dtype != "float32"


@pytest.mark.parametrize("name", ["nemotron-moe", "qwen3-next", "ministral"])
@GPU
def test_everything_at_once_under_memory_pressure(workers, checkpoint, name):
    """Requests arrive while others verify drafts in a padded batch, and more are sent than the workers admit."""
    folder, layouts = checkpoint(name), ("tp=2", "pp=2")
    options = {"max_batch_size": 3, "draft_tokens": 2, "chunk_tokens": 40, "snapshot_interval": 32}
    options |= {"host_pool_bytes": 1 << 18, "pool_bytes": tight_pool(workers, folder, layouts, 4, **options)}
    with workers.start_for_both_routes(folder, *layouts, patched.slowed(patched.run), **options) as pair:
        for _ in pair.each_route():
            prompts = [workers.prompt(20 + n % 3 * 20, n % 3) + workers.prompt(1 + 3 * n, 100 + n) for n in range(10)]
            alone = [workers.check(pair, prompt, 16) for prompt in prompts]
            answers = [
                pair.submit(prompt, 16, True, "a", "slow-" + (guessing(alone[n], {n, 9}) if n % 2 else ""))
                for _ in range(2)
                for n, prompt in enumerate(prompts)
            ]
            for prompt, answer in zip(prompts * 2, answers, strict=True):
                assert workers.gap(pair, prompt, pair.wait(answer)) < workers.tolerance
            tokens = [token for answer in answers for token in answer.tokens]
            assert 1 < max(token.batch_size for token in tokens) <= 3 and any(token.drafted for token in tokens)
            assert all(any(hits(answer)[side] for answer in answers) for side in (0, 1))
            assert [ended.live_bytes for ended in workers.check(pair, [5]).ended.values()] == [0, 0]


@GPU
@pytest.mark.parametrize("name", ["nemotron-latent-moe", "qwen3.5-moe"])
def test_graph_and_eager_decode_agree(workers, checkpoint, name):
    results = []
    for graphs in (False, True):
        with workers.start(checkpoint(name), "tp=1", "tp=1", patched.run, cuda_graphs=graphs) as pair:
            prompts = [workers.prompt(tokens) for tokens in (1, 40, 250)]
            answers = [pair.submit(prompt, 24, ignore_eos=True) for prompt in prompts]
            results.append([token.logprob for answer in answers for token in pair.wait(answer).tokens])
            assert all(workers.gap(pair, *each) < workers.tolerance for each in zip(prompts, answers, strict=True))
    assert results[1] == pytest.approx(results[0], abs=1e-3) or workers.dtype != "float32"


@GPU
@pytest.mark.parametrize(("name", "graphs"), [("nemotron-moe", True), ("qwen3.5-moe", False)])
def test_launching_a_step_never_waits_for_the_gpu_or_compiles(workers, checkpoint, name, graphs):
    if workers.device != "cuda":
        pytest.skip("needs a GPU")
    target, options = patched.run_without_waiting_or_compiling, {"draft_tokens": 2, "cuda_graphs": graphs}
    with workers.start(checkpoint(name), "tp=1", "tp=1", target, **options) as pair:
        prompts = [workers.prompt(tokens, tokens) for tokens in (1, 16, 17, 40, 500, 499, 498)]
        warm = Sampling(0.8, top_p=0.9, top_logprobs=2)
        for answer in [pair.submit(prompt, 6, sampling=warm) for prompt in prompts]:
            pair.wait(answer)
        workers.check(pair, [7], 6)
        workers.check(pair, [7, 8] * 20, 6)


def test_a_model_that_overflows_gives_an_error_and_no_token(workers, tmp_path):
    folder = checkpoints.save(checkpoints.CONFIGS["llama"], tmp_path)
    checkpoints.edit(folder, lambda tensors: tensors["model.norm.weight"].fill_(float("inf")))
    with workers.start(folder, "tp=1", "tp=1") as pair, pytest.raises(DisaggError, match="not a number"):
        pair.wait(pair.submit([5, 6], 4))
