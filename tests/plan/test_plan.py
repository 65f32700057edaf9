"""`jaxq plan`, with the real compilers. Whole models at full size are in `benchmarks/compiled/plans.py`."""

import dataclasses
import json
import math
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq import sources
from jaxq.formats.hub.headers import headers_of
from jaxq.plan import planner, targets
from jaxq.runtime.options import LoadOptions
from jaxq.runtime.random_weights import named_config

DATA = Path(__file__).parents[1] / "data"
TINY = DATA / "decoders" / "llama"


@pytest.mark.tpu_compile
def test_bonsais_layers_divide_over_sixteen_chips_and_no_weight_is_gathered(monkeypatch):
    pytest.importorskip("libtpu")
    table = named_config("bonsai-8b")
    table["config"]["num_hidden_layers"] = 1
    monkeypatch.setattr(sources, "named_config", lambda name: table)
    whole = sum(t.nbytes for t in sources.open_source("random:bonsai-8b", LoadOptions()).tensors.values())
    plan = planner.plan("random:bonsai-8b", LoadOptions(max_batch=16), targets.find_target("v5e-16"))
    assert plan.fits and plan.mesh == "tensor=16"
    assert {plan.kernels[name] for name in ("matmul", "fused_matmul", "paged_attention")} == {"tpu"}
    assert whole / 16 <= plan.weight_bytes < 1.3 * whole / 16
    decode = plan.steps["decode"]
    assert decode["pallas_calls"] >= 5 and decode["collectives"]["all-reduce"] >= 3
    # All but the logits are no larger than the batch's hidden states, and so smaller than any matrix.
    *states, logits = sorted(decode["exchanged"].values())
    assert max(states) <= 16 * 4096 * 4 < 1024 * 4096 // 8 and logits < 16 * 152_000 * 4


@pytest.mark.slow
def test_what_does_not_fit_gets_a_suggestion_that_does():
    options, target = LoadOptions(context=64, max_batch=8), targets.find_target("h100")
    roomy = planner.plan(TINY, options, target)
    cramped = planner.plan(TINY, options, dataclasses.replace(target, memory=roomy.weight_bytes))
    assert roomy.fits and roomy.suggestion is None and roomy.kernels["matmul"] == "xla"
    assert (cramped.fits, cramped.temporary_bytes, cramped.suggestion) == (False, None, "--target h100-2")


@pytest.mark.slow
def test_a_pictures_step_is_planned_with_its_tokens_divided():
    options = LoadOptions.parse("int8", attention="int8")
    plan = planner.plan(DATA / "flux-tiny", options, targets.find_target("h100-2"))
    assert plan.fits and plan.mesh == "sequence=2" and list(plan.steps) == ["encode", "step", "decode"]
    assert plan.kernels["matmul"] == "gpu" and "gpu" in plan.kernels["attention"]
    assert plan.steps["step"]["pallas_calls"] and plan.steps["step"]["collectives"]


@pytest.mark.heavy
def test_the_command_gives_an_rtx_4090_the_kernels_and_counts_its_bytes():
    flags = ["--quantize", "int8", "--context", "64", "--max-batch", "8", "--cache-memory", "1MB", "--json"]
    command = [sys.executable, "-m", "jaxq", "plan", TINY, "--target", " RTX4090", *flags]
    plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert plan["fits"] and plan["kernels"]["matmul"] == "gpu" and plan["memory_per_device"] == 18.9e9
    # A byte a weight, with rows padded to tiles of 64, and then the scales and the norms.
    shapes = [tensor.shape for file in TINY.glob("*.safetensors") for tensor in load_file(file).values()]
    codes = sum(math.ceil(shape[0] / 64) * 64 * shape[1] for shape in shapes if len(shape) == 2)
    assert codes < plan["weight_bytes"] < 1.2 * codes
    assert 0.9e6 < plan["cache_bytes"] <= 1e6
    # A step of 8 sequences holds at least their logits.
    vocabulary = json.loads((TINY / "config.json").read_text())["vocab_size"]
    assert plan["bytes_per_device"] > codes + 0.9e6 + 8 * vocabulary * 2


@pytest.mark.slow
def test_two_nodes_of_b200s_compile_with_the_kernels():
    flags = ["--quantize", "int8", "--context", "64", "--max-batch", "8", "--cache-memory", "1MB", "--json"]
    command = [sys.executable, "-m", "jaxq", "plan", TINY, "--target", "b200-16", *flags]
    plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert plan["fits"] and plan["mesh"] == "data=2,tensor=8"
    assert plan["kernels"]["matmul"] == plan["kernels"]["paged_attention"] == "gpu"
    assert plan["steps"]["decode"]["pallas_calls"] and plan["steps"]["decode"]["collectives"]["all-reduce"]


def test_more_nodes_add_replicas_and_are_suggested_only_with_a_mesh_that_divides():
    options, target = LoadOptions(context=64, max_batch=8), targets.find_target("h100-16")
    workload = planner._workload(TINY, options, target)
    assert (workload.mesh.shape["data"], workload.mesh.shape["tensor"]) == (2, 8)
    assert [{device.process_index for device in node.flat} for node in workload.mesh.devices] == [{0}, {1}]
    suggestions = [flags for flags, *_ in planner._alternatives(options, targets.find_target("h100-4"))]
    assert suggestions[1:3] == ["--target h100-8", "--target h100-16 --mesh tensor=16"]


def test_a_process_plans_for_one_kind_of_card():
    targets.find_target("h100-8").claim_assembler()
    with pytest.raises(jaxq.JaxqError, match="compiled for h100: plan for a100 in another"):
        planner.plan(TINY, LoadOptions(), targets.find_target("a100"))


@pytest.mark.heavy
def test_a_hub_model_is_planned_from_its_headers(smollm2, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with headers_of("HuggingFaceTB/SmolLM2-135M-Instruct") as folder:
        copied, real = (sources.open_source(path, LoadOptions()).tensors for path in (folder, smollm2))
        assert {n: t.spec for n, t in copied.items()} == {n: t.spec for n, t in real.items()}
        assert not copied["model.norm.weight"].read().any()


def test_an_unknown_target_and_a_mesh_that_is_too_large_are_named():
    with pytest.raises(jaxq.JaxqError, match=r"'v4-8'.*v5e-16"):
        targets.find_target("v4-8")
    with pytest.raises(jaxq.JaxqError, match="tensor=16 has 16 devices, but there are 8"):
        planner.plan(TINY, LoadOptions.parse(mesh="tensor=16"), targets.find_target("h100-8"))
