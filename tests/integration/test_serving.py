"""Real workers behind a real router, on loopback."""

import ipaddress
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest
import torch
import transformers
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from disagg.errors import DisaggError
from disagg.geometry import hub
from disagg.models import seeded
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.rpc import worker_pb2_grpc as stubs
from tests.integration.cluster import Cluster, Http, default_environment, events_of, free_port
from tests.integration.command import disagg, lines
from tests.transceiver.rig import eventually

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="class")
def four(tmp_path_factory, checkpoint, device):
    with Cluster(tmp_path_factory.mktemp("logs"), checkpoint("nemotron-moe"), device.type) as cluster:
        cluster.probe = Http(f"http://127.0.0.1:{(probe := free_port())}")
        plain = {"env": default_environment()}
        cluster.contexts = [
            cluster.worker("context", "tp=2", "--port-range", "23100-23139", "--chunk-size", 64, **plain),
            cluster.worker("context", "pp=2", "--route", "ucx", "--block-size", 8, **plain),
        ]
        cluster.generations = [
            cluster.worker("generation", "tp=1", "--probe-port", probe, "--draft-tokens", 2, **plain),
            cluster.worker("generation", "tp=3", "--chunk-size", 32, **plain),
        ]
        cluster.front = cluster.router(cluster.contexts, cluster.generations, **plain)
        cluster.http = cluster.front.http()
        cluster.http.await_ready(4, pairs=4)
        yield cluster


@pytest.mark.gpu
@pytest.mark.xdist_group("four layouts")
class TestFourLayouts:
    """The tests share these workers, and the last one stops them."""

    def test_64_requests_at_once_agree_with_transformers_and_leave_nothing(self, four, workers):
        prompts, before = [workers.prompt(1 + 3 * seed, seed) for seed in range(64)], four.http.status()
        with ThreadPoolExecutor(64) as pool:
            for prompt, choice in zip(prompts, pool.map(four.http.complete, prompts), strict=True):
                workers.verify(four.model, prompt, choice)
        four.http.await_idle()
        status, logged = four.http.status(), four.front.events("request")[-64:]
        assert (status["transfers"] - before["transfers"], status["recomputes"]) == (64, 0)
        assert not any(line["fallbacks"] for line in logged) and all(line["state_bytes"] for line in logged)
        assert len({line[role] for line in logged for role in ("context", "generation")}) == 4
        assert sorted(pair["route"] for pair in status["pairs"]) == ["direct", "direct", "ucx", "ucx"]
        assert all(worker["pool"]["cached_bytes"] > 0 for worker in status["workers"])

    def test_a_seed_gives_one_answer_on_every_pair_and_a_repeated_prompt_is_cached(self, four, workers):
        client, prompt = openai.OpenAI(base_url=f"{four.http.url}/v1", api_key="none"), workers.prompt(70, 100)

        def sample(seed, salt):
            more = {"ignore_eos": True, "cache_salt": salt}
            return client.completions.create(model="m", prompt=prompt, seed=seed, logprobs=3, extra_body=more)

        answers = [sample(1, salt) for salt in "aabcd"]
        assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 64, 0, 0, 0]
        (ids,) = {tuple(answer.choices[0].token_ids) for answer in answers}
        assert tuple(sample(2, "a").choices[0].token_ids) != ids
        expected = seeded.logprobs(workers.reference(four.model), prompt, ids)
        assert tuple(expected.argmax(-1).tolist()) != ids
        for row, id, top in zip(expected, ids, answers[0].choices[0].logprobs.top_logprobs, strict=True):
            listed = {*row.topk(3).indices.tolist(), id}
            assert top == pytest.approx({f"token_id:{each}": float(row[each]) for each in listed}, abs=1e-3)

    def test_a_generation_worker_computes_prompts_itself_beside_its_running_batch(self, four, workers):
        http, prompts = four.router([], four.generations).http(), [workers.prompt(k, k) for k in (1, 97, 33, 200)] * 2
        http.await_ready(2)
        with ThreadPoolExecutor(8) as pool:
            for prompt, choice in zip(prompts, pool.map(http.complete, prompts), strict=True):
                workers.verify(four.model, prompt, choice)
        assert (http.status()["transfers"], http.status()["recomputes"]) == (0, 8)
        http.await_idle()

    def test_with_default_settings_nothing_listens_beyond_loopback(self, four):
        for service in (four.front, *four.contexts, *four.generations):
            addresses = [ipaddress.ip_address(each.ip.removeprefix("::ffff:")) for each in service.listening()]
            assert addresses and all(address.is_loopback for address in addresses)
        # zmq and UCX, on each of two ranks.
        assert sum(23100 <= each.port < 23140 for each in four.contexts[0].listening()) == 4

    def test_grpcurl_lists_the_api(self, four):
        if not shutil.which("grpcurl"):
            pytest.skip("needs grpcurl")
        command = ["grpcurl", "-plaintext", four.contexts[0].address, "list", "disagg.v1.Worker"]
        names = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        assert names == [f"disagg.v1.Worker.{name}" for name in ("Abort", "Drain", "Generate", "Prefill", "Status")]

    def test_a_bad_call_is_refused_and_an_offer_can_be_aborted(self, four, workers):
        channels = [grpc.insecure_channel(each[0].address) for each in (four.contexts, four.generations)]
        (context, generation), good = map(stubs.WorkerStub, channels), {"key": "bad", "prompt": [5]}
        assert "disagg.v1.Worker" in ProtoReflectionDescriptorDatabase(channels[0]).get_services()
        assert health_pb2_grpc.HealthStub(channels[0]).Check(health_pb2.HealthCheckRequest()).status == 1

        def code(call):
            with pytest.raises(grpc.RpcError) as refusal:
                list(call)
            return refusal.value.code().name

        wrong = [{"prompt": []}, {"prompt": [211]}, {"key": "k" * 257}, {"sampling": {"temperature": float("nan")}}]
        assert {code(context.Prefill(pb.PrefillRequest(**good | each))) for each in wrong} == {"INVALID_ARGUMENT"}
        senders = ("x", "127.0.0.1:0", "192.0.2.1:1/ab", "127.0.0.1:1/ab.cd")
        codes = [code(generation.Generate(pb.GenerateRequest(prefill=good, sender=s, max_tokens=1))) for s in senders]
        assert codes == ["INVALID_ARGUMENT"] * 2 + ["FAILED_PRECONDITION"] * 2
        assert code(generation.Generate(pb.GenerateRequest(prefill=good, max_tokens=512))) == "OUT_OF_RANGE"
        assert code(generation.Prefill(pb.PrefillRequest(**good))) == "UNIMPLEMENTED"
        offer = context.Prefill(pb.PrefillRequest(**good))
        assert next(offer).HasField("prefilled") and context.Status(pb.StatusRequest()).pool.live_bytes > 0
        assert code(context.Prefill(pb.PrefillRequest(**good))) == "ALREADY_EXISTS"
        assert context.Abort(pb.AbortRequest(key="bad")).found and code(offer) == "ABORTED"
        four.http.await_idle()
        workers.verify(four.model, [5], four.http.complete([5]))

    def test_clients_that_leave_at_any_moment_free_both_pools(self, four, workers):
        def leave(index):
            body = {"model": "m", "prompt": workers.prompt(300, index), "max_tokens": 200, "ignore_eos": True}
            try:
                four.http.open("/v1/completions", body, timeout=0.002 * 1.3**index).close()
            except OSError:
                return True
            return False

        with ThreadPoolExecutor(4) as pool:
            assert sum(pool.map(leave, range(20))) >= 10
        with four.http.complete([5], 500, stream=True) as stream:
            next(events_of(stream))
        four.http.await_idle(10)

    def test_a_draining_worker_honours_its_offer_and_finishes_its_answer(self, four, workers):
        services, prompt = (four.contexts[0], four.generations[0]), workers.prompt(40)
        context, generation = (stubs.WorkerStub(grpc.insecure_channel(each.address)) for each in services)
        request, sender = pb.PrefillRequest(key="last", prompt=prompt), context.Status(pb.StatusRequest()).sender
        offer = context.Prefill(request)
        next(offer)
        services[0].process.terminate()
        eventually(lambda: context.Status(pb.StatusRequest()).draining)
        with pytest.raises(grpc.RpcError, match="stopping"):
            next(context.Prefill(pb.PrefillRequest(key="late", prompt=prompt)))
        time.sleep(0.5)
        assert four.probe.open("/ready").status == 200
        # This one is never offered. It keeps the worker up for the probes, however soon the answer ends.
        unoffered = generation.Generate(
            pb.GenerateRequest(prefill={"key": "never", "prompt": [5]}, sender=sender, max_tokens=1)
        )
        eventually(lambda: generation.Status(pb.StatusRequest()).requests)
        answer = generation.Generate(
            pb.GenerateRequest(prefill=request, sender=sender, max_tokens=300, ignore_eos=True)
        )
        assert next(answer).HasField("committed")
        generation.Drain(pb.DrainRequest())
        assert [four.probe.open(path).status for path in ("/health", "/ready")] == [200, 503]
        unoffered.cancel()
        tokens = [event.token for event in answer]
        choice = {"token_ids": [t.id for t in tokens], "logprobs": {"token_logprobs": [t.logprob for t in tokens]}}
        workers.verify(four.model, prompt, choice)
        assert (len(tokens), list(offer), [service.wait() for service in services]) == (300, [], [0, 0])
        workers.verify(four.model, prompt, four.http.complete(prompt))


def test_the_openai_client_gets_from_smollm2_what_transformers_gives(cluster):
    try:
        folder = hub.fetch(SMOL, ["*.json", "model.safetensors"])
    except DisaggError as error:
        pytest.skip(str(error))
    arguments = ("--model", SMOL, "--context", "tp=1", "--generation", "pp=2", "--device", "cpu", "--port", 0)
    service = cluster.start("serve", *arguments, env=default_environment(DISAGG_API_KEY="sesame"))
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(folder), seeded.reference(folder)
    messages = [{"role": "user", "content": "Say hi in Chinese with emoji"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = reference.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)[0, len(ids) :].tolist()
    assert any("\ufffd" in tokenizer.decode([id]) for id in expected)
    text, http = tokenizer.decode(expected, skip_special_tokens=True), service.http("sesame")
    http.await_ready(2, pairs=1)

    client = openai.OpenAI(base_url=f"{http.url}/v1", api_key="sesame")
    options = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 12}
    chunks = list(client.chat.completions.create(messages=messages, stream=True, **options))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text and "\ufffd" not in text
    answer = client.chat.completions.create(messages=messages, logprobs=True, **options)
    best = seeded.logprobs(reference, ids, expected).max(-1).values.tolist()
    assert [token.logprob for token in answer.choices[0].logprobs.content] == pytest.approx(best, abs=1e-3)
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens_details.cached_tokens) == (text, 32)
    assert client.completions.create(prompt="The capital of France is", stop=".", **options).choices[0].text == " Paris"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
    assert http.status()["transfers"] == 3 and service.stop() == 0
    assert not any(word in service.log.read_text() for word in ("sesame", "Chinese", "France"))


def test_a_taken_port_is_named_before_any_weights_load(cluster):
    router = cluster.router([], ["127.0.0.1:1"]).http().url.removeprefix("http://")
    result = disagg("worker", "--role", "context", "--model", cluster.model, "--listen", router)
    assert (
        result.returncode == 1 and result.stderr.startswith("disagg: cannot listen") and result.stderr.count("\n") == 1
    )


@pytest.mark.gpu
@pytest.mark.long
def test_the_serving_benchmark_times_both_setups(checkpoint, device):
    load = ("--requests", 6, "--rate", 20, "--tokens", 40, "--max-tokens", 4, "--device", device.type)
    (output,) = lines("bench", "serve", "--model", checkpoint("granite"), *load)
    pair, alone = output["results"]
    assert (pair["transfers"], alone["transfers"], alone["transfer_share"]) == (6, 0, 0)
    assert 0 <= pair["transfer_share"] < 1 and pair["moving_share"] > 0
    assert pair["tokens_per_second"] == pytest.approx(4 * pair["requests_per_second"])
