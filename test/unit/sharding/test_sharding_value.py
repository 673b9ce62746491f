"""Checks `Sharding`: its text, conversions, tiles, errors and limits.

Random shardings are compared with JAX, NumPy and jaxlib's `HloSharding`. That last one only gets valid text, since it
can abort the process.
"""

import math
import pickle
import re
import tracemalloc

import jax
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from hlopass._jax_private import HloSharding
from hlopass.dialect_utils import Sharding, ShardingError
from hlopass.dialect_utils.sharding.picture import draw_tiles

NAMED_MESH_TEXTS = [
    "{mesh['a'=2,'b'=4], [{'a', ?}, {'b':(1)2}], replicated={'b':(2)2}}",
    "{mesh['a'=2,'b'=2], device_ids=(3,2,1,0), [{'a'}, {?}]}",
    "{mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)), [{'a'}, {}]}",
    "{mesh['a'=2,'b'=2,'c'=2], [{'b'}], unreduced={'a'}, manual={'c'}}",
    "{mesh['a'=2], manual}",
    "{mesh[], replicated}",
]


def join(numbers):
    """Join items with commas."""
    return ",".join(map(str, numbers))


def draw_factors(rng, count, length):
    """Draw `length` integers whose product is `count`, which has no prime factors but 2 and 3."""
    factors = [1] * length
    for prime in (2, 3):
        while count % prime == 0:
            factors[rng.integers(length)] *= prime
            count //= prime
    return factors


def draw_tiled(rng):
    """Draw the text of a tiled sharding, without its braces: listed devices or an iota, with or without subgroups."""
    count = int(rng.choice([2, 4, 6, 8, 12, 16, 24, 36]))
    kinds = list(rng.choice(["replicated", "manual", "unreduced"], rng.choice([0, 0, 1, 1, 2, 3])))
    shape = draw_factors(rng, count, int(rng.integers(1, 4)) + len(kinds))
    if rng.random() < 0.3:
        devices = join(rng.permutation(count))
    else:
        reshape = draw_factors(rng, count, int(rng.integers(1, 5)))
        devices = f"<=[{join(reshape)}]" + (f"T({join(rng.permutation(len(reshape)))})" if len(reshape) > 1 else "")
    if kinds == ["replicated"] and rng.random() < 0.7:
        return f"devices=[{join(shape)}]{devices} last_tile_dim_replicate"
    return f"devices=[{join(shape)}]{devices}" + (f" last_tile_dims={{{join(kinds)}}}" if kinds else "")


def draw_text(rng, *, may_be_tuple=True):
    """Draw the text of a sharding of any kind, sometimes with a shard group or metadata."""
    if may_be_tuple and rng.random() < 0.1:
        return "{" + ", ".join(draw_text(rng, may_be_tuple=False) for _ in range(rng.integers(8))) + "}"
    untiled = ["replicated", "manual", "unknown", "unreduced", f"maximal device={rng.integers(9)}"]
    body = rng.choice(untiled) if rng.random() < 0.15 else draw_tiled(rng)
    group = rng.choice(["", "", f" shard_as {rng.integers(3)}", f" shard_like {rng.integers(3)}"])
    return "{" + body + group + rng.choice(["", "", ' metadata={op_name="f/g" source_line=7}']) + "}"


def test_text_protos_and_equality_agree_with_xla():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        text = draw_text(rng)
        # XLA takes a second reading to see that a lone subgroup among empty ones covers all devices.
        ours, theirs = Sharding.parse(text), HloSharding.from_proto(HloSharding.from_string(text).to_proto())
        assert Sharding.parse(ours.to_text()).to_text() == ours.to_text()
        assert HloSharding.from_proto(ours.to_proto()) == theirs
        assert str(Sharding.parse(str(theirs))) == str(theirs)
        # To sort several subgroups, XLA now and then lists the devices of what is still an iota.
        if str(ours).count("<=") == str(theirs).count("<=") or not re.search(r"last_tile_dims=\{\w+,", text):
            assert str(ours) == str(theirs), text
            assert Sharding.from_proto(theirs.to_proto()).to_text() == ours.to_text()
        if ours.kind == "tiled":
            assert ours.devices.ravel().tolist() == list(theirs.tile_assignment_devices())
            listed = Sharding.tile(ours.devices, ours.subgroups)
            assert listed == ours.without_shard_group()
            assert hash(listed) == hash(ours.without_shard_group())


def test_tiles_agree_with_jax():
    rng = np.random.default_rng(1)
    for _ in range(100):
        tiles = draw_factors(rng, 8, 4)
        sharding = Sharding.tile(rng.permutation(8).reshape(tiles), ["replicated"])
        shape = [count * int(rng.integers(1, 4)) for count in tiles[:3]]
        theirs = sharding.to_jax(jax.devices())
        assert Sharding.from_jax(theirs, 3) == sharding
        assert sharding.shard_shape(shape) == theirs.shard_shape(tuple(shape))
        for device, slices in theirs.devices_indices_map(tuple(shape)).items():
            starts, limits, _ = zip(*map(slice.indices, slices, shape), strict=True)
            assert (sharding.tile_offset(shape, device.id), sharding.tile_limit(shape, device.id)) == (starts, limits)


def test_indices_and_transposition_agree_with_numpy():
    rng = np.random.default_rng(2)
    for _ in range(400):
        sharding = Sharding.parse("{" + draw_tiled(rng) + "}")
        if sharding.kind != "tiled":
            continue
        devices, rank = sharding.devices, len(sharding.tile_counts)
        for index, device in np.ndenumerate(devices):
            assert sharding.tile_index(device) == index[:rank]
            assert sharding.device_for_tile(index) == device
            assert sharding.device_for_tile(index[:rank]) == devices[index[:rank]].flat[0]
        assert not sharding.uses_device(devices.size)
        order = rng.permutation(rank).tolist()
        expected = devices.transpose([*order, *range(rank, devices.ndim)])
        assert sharding.transpose(order) == Sharding.tile(expected, sharding.subgroups)


def test_shardy_attributes_round_trip():
    rng = np.random.default_rng(3)
    with make_ir_context(), ir.Location.unknown():
        for _ in range(400):
            sharding = Sharding.parse("{" + draw_tiled(rng) + "}")
            if sharding.kind == "tiled" and set(sharding.subgroups) <= {"replicated"}:
                assert Sharding.from_sdy(sharding.to_sdy(len(sharding.tile_counts))) == sharding


@pytest.mark.parametrize(
    ("text", "attribute"),
    [
        ("{devices=[2,4]<=[4,2]T(1,0)}", '<@mesh, [{"b"}, {"a"}]>'),
        ("{devices=[1,8]<=[8]}", '<@mesh, [{}, {"a", "b"}]>'),
        ("{devices=[2,1,4]<=[8] last_tile_dim_replicate}", '<@mesh, [{"a":(1)2}, {}]>'),
        ("{devices=[4,1,2]<=[8] last_tile_dims={unreduced}}", '<@mesh, [{"a"}, {}], unreduced={"b"}>'),
        ("{devices=[2,1,4]4,5,6,7,0,1,2,3 last_tile_dim_replicate}", '<@backwards, [{"c":(1)2}, {}]>'),
        ("{replicated}", "<@mesh, [{}, {}]>"),
        ("{maximal device=3}", "<mesh<[], device_ids=[3]>, []>"),
    ],
)
def test_shardy_attributes_use_the_module_s_meshes(text, attribute):
    with make_ir_context():
        module = ir.Module.parse(
            'sdy.mesh @mesh = <["a"=4, "b"=2]> sdy.mesh @backwards = <["c"=8], device_ids=[7, 6, 5, 4, 3, 2, 1, 0]>'
        )
        built = Sharding.parse(text).to_sdy(2, module)
        assert str(built) == "#sdy.sharding" + attribute
        assert Sharding.from_sdy(built, module) == Sharding.parse(text)


@pytest.mark.parametrize("spec", [P("a", "b"), P(("b", "a"), None), P(None, "b"), P("a", None, unreduced={"b"})])
def test_named_shardings_round_trip(spec):
    named = NamedSharding(jax.make_mesh((4, 2), ("a", "b"), (AxisType.Explicit,) * 2), spec)
    assert Sharding.from_jax(named, 2).to_jax(named.mesh) == named


def test_a_mesh_that_cannot_express_a_sharding_says_so():
    with pytest.raises(ShardingError, match="cannot express"):
        Sharding.tile_iota([2, 4]).to_jax(jax.make_mesh((8,), ("a",)))


@pytest.mark.parametrize("text", NAMED_MESH_TEXTS)
def test_text_over_a_named_mesh(text):
    ours, theirs = Sharding.parse(text), HloSharding.from_string(text)
    assert str(ours) == str(theirs)
    assert ours == Sharding.parse(str(HloSharding.v3_to_v2_sharding(theirs))) == Sharding.from_proto(theirs.to_proto())


def test_constructors():
    assert str(Sharding.replicate()) == "{replicated}"
    assert str(Sharding.assign_device(5)) == "{maximal device=5}"
    assert str(Sharding.tile([[0, 3], [2, 1]])) == "{devices=[2,2]0,3,2,1}"
    assert str(Sharding.tile_1d(4)) == "{devices=[4]<=[4]}"
    assert str(Sharding.tile_iota([2, 3], [3, 2], [1, 0])) == "{devices=[2,3]<=[3,2]T(1,0)}"
    nested = Sharding.tuple_of([Sharding.tuple_of([Sharding.manual(), Sharding.unknown()]), Sharding.unreduced()])
    assert str(nested) == "{{manual}, {unknown}, {unreduced}}"
    assert pickle.loads(pickle.dumps(nested)) == nested
    with pytest.raises(AttributeError):
        nested.kind = "manual"


def test_unique_device():
    third = Sharding.assign_device(3)
    assert (third.unique_device, third.uses_device(3), third.uses_device(2)) == (3, True, False)
    assert Sharding.tuple_of([third, third]).unique_device == 3
    assert Sharding.tuple_of([third, Sharding.assign_device(4)]).unique_device is None
    assert Sharding.tuple_of([third, Sharding.assign_device(4)]).uses_device(4)
    assert Sharding.replicate().unique_device is None


def test_uneven_tiles_are_padded():
    sharding = Sharding.tile_1d(4)
    assert sharding.shard_shape([5]) == (2,)
    corners = [sharding.tile_offset([5], device) + sharding.tile_limit([5], device) for device in range(4)]
    assert corners == [(0, 2), (2, 4), (4, 5), (5, 5)]


def test_shard_groups():
    ungrouped = Sharding.tile_1d(2)
    variants = [ungrouped, ungrouped.shard_as(1), ungrouped.shard_as(2), ungrouped.shard_like(1)]
    assert len(set(variants)) == 4
    assert [variant.shard_group for variant in variants] == [None, ("shard_as", 1), ("shard_as", 2), ("shard_like", 1)]
    assert {variant.without_shard_group() for variant in variants} == {ungrouped}
    assert not Sharding.tuple_of(variants).is_in_shard_group
    assert not Sharding.tuple_of([]).is_in_shard_group
    assert Sharding.tuple_of(variants[1:]).is_in_shard_group
    assert Sharding.tuple_of(variants).shard_like(7).shard_group == ("shard_like", 7)


def test_metadata_is_kept_but_does_not_count():
    entries = {"op_name": 'a"é\n', "source_line": -3}, {"op_type": "conv", "source_end_column": 300}
    sharding = Sharding.manual().with_metadata(*entries)
    expected = r'{manual metadata={{op_name="a\"\303\251\n" source_line=-3}, {op_type="conv" source_end_column=300}}}'
    assert sharding.to_text() == expected
    assert Sharding.parse(expected).metadata == Sharding.from_proto(sharding.to_proto()).metadata == entries
    assert {sharding} == {Sharding.manual()}


@pytest.mark.parametrize(
    ("text", "shape", "faults"),
    [
        ("{devices=[2,2]<=[4]}", (3, 5), []),
        ("{devices=[2,2]<=[4] last_tile_dim_replicate}", (3,), []),
        ("{devices=[2]<=[2]}", (3, 5), ["it tiles 1 dimensions, but the tensor has 2", "it covers 2 of the 4 devices"]),
        ("{devices=[4]0,1,2,9}", (8,), ["it uses device 9, but there are only 4 devices"]),
        ("{maximal device=4}", (), ["it uses device 4, but there are only 4 devices"]),
        ("{{replicated}}", (3,), ["a tuple sharding cannot shard one tensor"]),
        ("{replicated}", [(3,)], ["a tuple needs a tuple sharding"]),
        ("{{replicated}}", [(3,), ()], ["the sharding has 1 elements, but the tuple has 2"]),
        ("{{manual}, {devices=[4]<=[4]}}", [(3,), ()], ["element 1: it tiles 1 dimensions, but the tensor has 0"]),
    ],
)
def test_faults(text, shape, faults):
    assert Sharding.parse(text).faults(shape, 4) == faults


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected '{' but found the end, at character 1"),
        ("{replicated} x", "expected the end of the sharding"),
        ("{replicate}", "found 'replicate', at character 2"),
        ("{devices=[2]0,0}", "device 0 holds more than one tile"),
        ("{devices=[2,2]0,1}", "has 4 tiles, but 2 devices are listed"),
        ("{devices=[2]-1,0}", "device -1 is not between"),
        ("{devices=[0]<=[0]}", "has a dimension with no tiles"),
        ("{devices=[4]<=[3]}", r"has 4 tiles, but the iota \[3\] has 3"),
        ("{devices=[4]<=[2,2]T(0,0)}", "is not a permutation"),
        ("{devices=[2]0,1 last_tile_dims={manual, manual}}", "2 subgroups do not fit"),
        ("{devices=[2]0,1 last_tile_dim_replicate last_tile_dims={manual}}", "exclude each other"),
        ("{replicated manual}", "exclude each other"),
        ("{maximal}", "'maximal' and 'device' go together"),
        ("{shard_as 1}", "a sharding needs one of"),
        ("{unknown shard_as -1}", "shard group -1"),
        ('{replicated metadata={op_name="\\q"}}', "expected a quoted UTF-8 string"),
        ("{mesh['a'=2], [{'a'}, {'a'}]}", "the axis 'a' is used twice"),
        ("{mesh['a'=2], [{'b'}]}", "the mesh has no axis 'b'"),
        ("{devices=[65536,65536]<=[4294967296]}", "past the limit of 2147483647 devices"),
        pytest.param("{maximal device=" + "9" * 5000 + "}", "at most 19 digits", id="long number"),
        pytest.param("{devices=[" + "1," * 300 + "1]0}", "past the limit of 256 items", id="high rank"),
        pytest.param("{" * 100_000, "tuple shardings do not nest", id="deep"),
    ],
)
def test_malformed_text(text, message):
    with pytest.raises(ShardingError, match=message):
        Sharding.parse(text)


def test_mutated_text_is_refused_or_safe_for_xla():
    rng = np.random.default_rng(4)
    pieces = [*"{}[](),=<T'\"\\:?-0123 \0é", "/*", "<=", "9" * 12, " last_tile_dim_replicate", " maximal", " shard_as "]
    accepted = 0
    for _ in range(6000):
        text = str(rng.choice(NAMED_MESH_TEXTS)) if rng.random() < 0.2 else draw_text(rng)
        for _ in range(rng.integers(1, 3)):
            at = int(rng.integers(len(text) + 1))
            text = text[:at] + pieces[rng.integers(len(pieces))] * int(rng.integers(2)) + text[at + rng.integers(3) :]
        try:
            sharding = Sharding.parse(text)
        except ShardingError:
            continue
        accepted += 1
        assert Sharding.parse(sharding.to_text()) == sharding
        assert Sharding.from_proto(sharding.to_proto()) == sharding, text
    assert 300 < accepted < 3000


def test_a_huge_iota_takes_no_memory():
    tracemalloc.start()
    text = "{devices=[1024,512,2048]<=[2048,512,1024]T(2,1,0) last_tile_dim_replicate}"
    sharding = Sharding.parse(text)
    assert {sharding} == {Sharding.parse(str(sharding)).transpose([1, 0]).transpose([1, 0])}
    assert sharding.faults((4096, 4096), 2**30) == []
    assert sharding.tile_index(sharding.device_for_tile((1000, 300, 2000))) == (1000, 300)
    assert Sharding.from_proto(sharding.to_proto()) == sharding
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    with pytest.raises(ShardingError, match=f"{math.prod([1024, 512, 2048])} devices are past the limit of 1048576"):
        _ = sharding.devices


def test_picture():
    assert draw_tiles(Sharding.parse("{devices=[2,1,2,2]<=[4,2]T(1,0) last_tile_dim_replicate}"), (5, 3, 8)) == [
        "         d2 0:4   d2 4:8",
        "       +--------+--------+",
        "d0 0:3 |  0,2   |  4,6   |",
        "       +--------+--------+",
        "d0 3:5 |  1,3   |  5,7   |",
        "       +--------+--------+",
    ]


@pytest.mark.parametrize("body", ["[{'a'}], unreduced=max{'b'}", "unreduced=min", "[{}], unreduced=sum{'a'}"])
def test_an_unreduced_sharding_keeps_its_reduction(body):
    text = f"{{mesh['a'=2,'b'=4], {body}}}"
    sharding = Sharding.parse(text)
    assert "unreduced" in (sharding.kind, *sharding.subgroups) and str(sharding) == sharding.to_text() == text
    data = sharding.to_proto().SerializeToString()
    assert [b"MAX" in data, b"MIN" in data] == ["max" in body, "min" in body]
    with pytest.raises(ValueError, match="expected sum, max or min"):
        Sharding.parse("{mesh['a'=2], [{}], unreduced=mean{'a'}}")
