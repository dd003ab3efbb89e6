"""A model's identity changes with any of its weights, and with nothing about how they are stored."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from disagg.errors import DisaggError
from disagg.models import digest
from disagg.models.source import open_model
from tests import checkpoints

WIDE = checkpoints.CONFIGS["qwen3.5-moe"] | {"num_hidden_layers": 2, "num_experts": 8, "moe_intermediate_size": 96}
EXPERTS = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return checkpoints.save(WIDE, tmp_path_factory.mktemp("base"), save_original_format=False)


@pytest.fixture
def folder(base, tmp_path):
    return shutil.copytree(base, tmp_path / "model")


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """The names of the tensors that have been read. Even a new file is remembered, in a place of the test's own."""
    names, open_file = [], digest.open_file

    class Counted:
        def __init__(self, path):
            self.file = open_file(path)
            self.keys = self.file.keys

        def get_tensor(self, name):
            names.append(name)
            return self.file.get_tensor(name)

    monkeypatch.setattr(digest, "open_file", Counted)
    monkeypatch.setattr(digest, "_SETTLED_SECONDS", 0)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return names


def identity(folder):
    return open_model(str(folder), "cpu").identity


def test_a_fine_tune_of_some_experts_in_a_fused_tensor_is_another_model(base, folder):
    assert identity(folder) == identity(base)
    checkpoints.edit(folder, lambda tensors: tensors[EXPERTS].index_fill_(0, torch.tensor([1, 2, 3, 5, 6]), 0.1))
    assert identity(folder)["weights"] != identity(base)["weights"]


def test_one_bit_of_any_tensor_changes_it_and_so_does_moving_a_value(tmp_path):
    names = ["a", "b", "mtp.fc.weight", "model.visual.patch.weight"]
    tensors = {name: torch.rand(300, 100).bfloat16() for name in names} | {"scale": torch.tensor(1.0)}
    variants = [tensors, tensors | {"a": tensors["b"].clone(), "b": tensors["a"].clone()}]
    variants += [tensors | {"a": change(tensors["a"]).contiguous()} for change in (torch.t, lambda a: a.roll(1))]
    variants += [tensors | {"a": tensors["a"].view(other)} for other in (torch.float16, (100, 300))]
    for name, at in [("scale", 0), *((name, at) for name in names for at in (0, 9001, 59999))]:
        (changed := tensors[name].clone()).flatten().view(torch.uint8)[at] ^= 1
        variants.append(tensors | {name: changed})
    for index, variant in enumerate(variants):
        save_file(variant, tmp_path / str(index))
    assert len({digest.weights_digest([tmp_path / str(index)]) for index in range(len(variants))}) == len(variants)


def test_it_does_not_depend_on_how_the_checkpoint_is_cut_into_files(base, tmp_path):
    checkpoints.save(WIDE, tmp_path, save_original_format=False, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3 and identity(tmp_path) == identity(base)


def test_ranks_that_share_the_reading_each_read_a_part_and_get_the_same_digest(base, reads, monkeypatch):
    monkeypatch.setattr(digest, "_SETTLED_SECONDS", 1e9)
    files, barrier, parts = [base / "model.safetensors"], threading.Barrier(3), {}

    def rank(number):
        def gather(part):
            parts[number] = part
            barrier.wait(20)
            return list(parts.values())

        return digest.weights_digest(files, digest.Share(number, 3, gather))

    with ThreadPoolExecutor(3) as threads:
        digests, names = set(threads.map(rank, range(3))), sorted(load_file(files[0]))
    assert sorted(reads) == names and max(map(len, parts.values())) <= len(names) // 3 + 1
    assert digests == {digest.weights_digest(files)}


def test_a_warm_start_reads_no_weight_but_notices_one_that_was_changed_in_place(folder, reads):
    path, first = folder / "model.safetensors", identity(folder)
    reads.clear()
    assert identity(folder) == first and not reads
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-20_000, os.SEEK_END)
        file.write(b"\x01\x02")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert identity(folder) != first


@pytest.mark.parametrize("text", ["", "[1, 2]", "{}", "null"])
def test_a_memory_that_is_damaged_or_cannot_be_written_costs_only_time(folder, reads, tmp_path, text):
    first = identity(folder)
    (record,) = (tmp_path / "assets").rglob("*.json")
    record.write_text(text)
    assert identity(folder) == first and json.loads(record.read_text())
    shutil.rmtree(tmp_path / "assets")
    (tmp_path / "assets").touch()
    assert identity(folder) == first


def test_a_file_whose_times_prove_nothing_is_read_at_every_start(folder, reads, monkeypatch):
    """As in a squashfs image, where a fine-tune's file may have the same inode, size and times."""
    status = os.stat_result((0, 1, 0, 0, 0, 0, 1, 0, 0, 0), {"st_ctime": 0.0, "st_ctime_ns": 0, "st_mtime_ns": 0})
    monkeypatch.setattr(digest, "_status", lambda _: status)
    first = identity(folder)
    checkpoints.edit(folder, lambda tensors: tensors[EXPERTS][3, 5, 7].add_(1))
    assert identity(folder) != first


@pytest.mark.parametrize("replaced", ["file", "link"])
def test_weights_that_another_program_has_loaded_must_be_older_than_it(folder, tmp_path_factory, replaced):
    staged = shutil.copytree(folder, tmp_path_factory.mktemp("staged") / "model")
    (link := staged.with_name("current")).symlink_to(folder)
    files, started = [link / "model.safetensors"], time.time()
    digest.check_older(files, started)
    time.sleep(0.02)
    if replaced == "file":
        os.replace(staged / "model.safetensors", folder / "model.safetensors")
    else:
        link.unlink(), link.symlink_to(staged)
    with pytest.raises(DisaggError, match="changed while they were read"):
        digest.check_older(files, started)


def test_a_rank_refuses_weights_that_were_replaced_after_their_digest_was_taken(folder, workers):
    pair = workers.pair(folder, "tp=1", "tp=1")
    checkpoints.edit(folder, lambda tensors: tensors[EXPERTS][3, 5, 7].add_(1))
    with pytest.raises(DisaggError, match="changed while they were read"):
        pair.start()
