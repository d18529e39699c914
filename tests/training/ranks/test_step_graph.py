"""What a step does on a device, read from the graph that TensorFlow has optimized and runs."""

import collections

import keras
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels

import hvdtape as hvd
from tests.support.models import assert_same_weights, compiled, dense, regression
from tests.support.world import DEVICE, FP16_BY_ALLREDUCE, SIZE, on_horovod, slow

HOST = "CPU:0"
LAYERS = 4


def stack():
    layers = [dense(4, seed, activation="tanh", use_bias=False) for seed in range(LAYERS)]
    return keras.Sequential([keras.Input((4,)), *layers])


class Running:
    """The graphs of all devices for the step that `run` runs, joined where they send."""

    def __init__(self, run):
        context.enable_run_metadata()
        context.export_run_metadata()  # What was recorded before.
        try:
            run()
        finally:
            functions = context.export_run_metadata().function_graphs
            context.disable_run_metadata()
        # An eager op of another thread ends a record, so the partitions may be in several.
        step = [
            graph
            for function in functions
            for graph in function.partition_graphs
            if any("hvdtape_gradients" in node.name for node in graph.node)
        ]
        self.nodes = {node.name: node for graph in step for node in graph.node}
        self.inputs = {
            name: [source.lstrip("^").split(":")[0] for source in node.input]
            for name, node in self.nodes.items()
        }
        senders = {node.attr["tensor_name"].s: node for node in self.of("_Send", "_HostSend")}
        self.crossing = collections.defaultdict(list)
        """For each device, the nodes whose data it sends. A bare dependency is an empty Const."""
        for receiver in self.of("_Recv", "_HostRecv"):
            sender = senders[receiver.attr["tensor_name"].s]
            self.inputs[receiver.name].append(sender.name)
            source = self.nodes[self.inputs[sender.name][0]]
            if source.op != "Const" or tf.make_ndarray(source.attr["value"].tensor).size:
                self.crossing[sender.device[-5:]].append((source, sender.attr["T"].type))

    def of(self, *ops):
        return [node for node in self.nodes.values() if node.op in ops]

    def before(self, node):
        found, waiting = set(), [node.name]
        while waiting:
            new = set(self.inputs[waiting.pop()]) - found
            found |= new
            waiting += new
        return found


def custom_step(wrap, **options):
    with tf.device(DEVICE):
        model = stack()
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), bucket_bytes=64, **options)
        optimizer.build(model.trainable_variables)
        x, y = map(tf.identity, hvd.shard(regression(2 * SIZE)))

    @wrap
    def step(x, y):
        with tf.device(DEVICE):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            variables = model.trainable_variables
            optimizer.apply(tape.gradient(loss, variables), variables)

    with tf.device(DEVICE):
        return model, Running(lambda: step(x, y))


def assert_one_round_and_no_stop(graph):
    (header,) = graph.of("HorovodAllgather")
    buckets = graph.of("HorovodAllreduce")
    assert header.device.endswith(HOST)
    assert {bucket.device[-5:] for bucket in buckets} == {DEVICE}
    assert not graph.of("HorovodAlltoall", "EagerPyFunc", "PyFunc", "Switch")
    on_host = {name for name, node in graph.nodes.items() if node.device.endswith(HOST)}
    assert graph.crossing[DEVICE] == []
    for bucket in buckets:
        # No bucket waits for the header, nor for anything else that waits for the device.
        for name in graph.before(bucket) & on_host:
            assert graph.before(graph.nodes[name]) <= on_host, name
    # All that the host gives the device is an axis, which a kernel reads in host memory.
    ours = [dtype for source, dtype in graph.crossing[HOST] if "hvdtape_" in source.name]
    assert set(ours) == {tf.int32.as_datatype_enum}
    state = graph.of("AssignAddVariableOp", "AssignVariableOp", "HvdtapeBegin", "If")
    assert {node.name for node in state if "hvdtape_uncompiled" in node.name} <= on_host


@on_horovod
@pytest.mark.parametrize("compression", ["none", FP16_BY_ALLREDUCE], ids=str)
@pytest.mark.parametrize("xla", [False, True])
def test_a_step_takes_one_round_and_never_stops_on_the_host(xla, compression):
    _, graph = custom_step(hvd.function(jit_compile=xla), compression=compression)
    assert len(graph.of("HorovodAllreduce")) == LAYERS * (1 if compression == "none" else 2)
    assert_one_round_and_no_stop(graph)


@on_horovod
@pytest.mark.parametrize("xla", [False, slow(True)])
def test_powersgd_sends_twice_and_the_host_reads_nothing(xla):
    codec = hvd.Compression.powersgd(rank=1, start_step=0)
    _, graph = custom_step(hvd.function(jit_compile=xla), compression=codec)
    assert [node.device[-5:] for node in graph.of("HorovodAllreduce")] == [DEVICE] * 2
    assert not graph.of("HorovodAlltoall", "EagerPyFunc", "PyFunc", "Switch")
    assert graph.crossing[DEVICE] == []


@pytest.mark.slow
@on_horovod
@pytest.mark.parametrize("compression", ["none", FP16_BY_ALLREDUCE], ids=str)
@pytest.mark.parametrize("xla", [False, True])
def test_sharded_state_takes_a_reducescatter_and_an_allgather_on_the_device(xla, compression):
    wrap = hvd.function(jit_compile=xla)
    _, graph = custom_step(wrap, compression=compression, shard_optimizer_state=True)
    messages = graph.of("HorovodReducescatter", "HorovodAllgather")
    on_device = [node.op for node in messages if node.device.endswith(DEVICE)]
    assert sorted(on_device) == ["HorovodAllgather", "HorovodReducescatter"]
    assert not graph.of("HorovodAlltoall", "EagerPyFunc", "PyFunc", "Switch")
    assert graph.crossing[DEVICE] == []


def is_computed_on_the_host(op):
    """Whether TensorFlow's kernel for a GPU takes the first input in host memory."""
    fitting = {
        kernel.device_type: kernel
        for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
        if kernel.device_type in ("GPU", "DEFAULT")
        and all(
            op.get_attr(limit.name).as_datatype_enum in limit.allowed_values.list.type
            for limit in kernel.constraint
        )
    }
    kernel = fitting.get("GPU") or fitting.get("DEFAULT")
    return bool(kernel) and op.op_def.input_arg[0].name in kernel.host_memory_arg


@on_horovod
@pytest.mark.parametrize("compression", ["none", "fp16", "int8"])
def test_a_gpu_would_keep_sparse_rows_on_the_device(compression):
    def reduce(values, indices):
        rows = tf.IndexedSlices(values, indices, tf.constant([100, 8]))
        tf.reduce_max(tf.bitcast(values, tf.int32), name="witness")
        return hvd.allreduce(rows, compression=compression)

    specs = tf.TensorSpec([None, 8]), tf.TensorSpec([None], tf.int64)
    graph = tf.function(reduce).get_concrete_function(*specs).graph
    operations = [op for op in graph.get_operations() if op.inputs]
    with_rows = [op for op in operations if not op.inputs[0].shape.is_fully_defined()]
    on_host = [op.name for op in with_rows if is_computed_on_the_host(op)]
    assert on_host == ["witness"] * tf.test.is_built_with_cuda()


@on_horovod
def test_sums_of_int64_avoid_the_kernel_that_would_round_them():
    with tf.device(DEVICE):
        step = tf.function(lambda: hvd.allreduce(tf.constant([2**60 + 1], tf.int64), op="sum"))
        operations = step.get_concrete_function().graph.get_operations()
        assert step() == SIZE * (2**60 + 1)
    assert [op.device[-5:] for op in operations if op.type == "HorovodAllreduce"] == [HOST]


@on_horovod
def test_a_step_of_fit_takes_one_round_too():
    with tf.device(DEVICE):
        model = hvd.distribute(compiled(stack(), jit_compile=True), bucket_bytes=64)
        data = hvd.shard(regression(2 * SIZE))
        graph = Running(lambda: model.fit(*data, verbose=0))
    assert_one_round_and_no_stop(graph)


@on_horovod
def test_under_xla_buckets_leave_while_the_backward_pass_goes_on():
    model, graph = custom_step(hvd.function(jit_compile=True))
    programs = graph.of("StatefulPartitionedCall", "PartitionedCall", "XlaLaunch")
    messages = graph.of("HorovodAllreduce")
    needed = sorted(sum(p.name in graph.before(m) for p in programs) for m in messages)
    assert (needed, len(programs)) == ([*range(1, LAYERS + 1)], LAYERS + 1)
    waiting = [p for p in programs if any(m.name in graph.before(p) for m in messages)]
    assert len(waiting) == 1  # The update.
    reference = compiled(stack())
    reference.train_on_batch(*regression(2 * SIZE))
    assert_same_weights(model, reference)


@on_horovod
def test_under_xla_a_call_ends_only_after_its_messages():
    """Otherwise the watchdog would not see a rank that is stuck in one."""
    _, graph = custom_step(hvd.function(jit_compile=True))
    (end,) = graph.of("HvdtapeEnd")
    assert {node.name for node in graph.of("HorovodAllreduce")} <= graph.before(end)


@on_horovod
def test_programs_pass_each_other_neither_weights_nor_shapes():
    model = stack()

    @hvd.function(jit_compile=True, input_signature=[tf.TensorSpec([None, 4])])
    def step(x):
        with hvd.DistributedGradientTape(bucket_bytes=64) as tape:
            rows = tf.shape(x)[0]
            for layer in model.layers:
                x = tf.tile(layer(x)[:rows], [2, 1])
        return tape.gradient(x, model.trainable_variables)

    graph = step.get_concrete_function().graph
    results = [t for op in graph.get_operations() if "Partitioned" in op.type for t in op.outputs]
    assert len(results) > 2 * LAYERS
    assert not any(tensor.dtype.is_integer for tensor in results)
    assert sum(tensor.shape == (4, 4) and tensor.shape[0] == 4 for tensor in results) == LAYERS


@pytest.mark.parametrize("middle", ["batch norm", "lstm"])
@pytest.mark.slow
def test_a_step_that_is_cut_many_times_equals_one_process(middle):
    def make(norm, **options):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        between = [layers.Reshape((2, 2)), layers.LSTM(4)] if middle == "lstm" else [norm()]
        return compiled(
            keras.Sequential([keras.Input((4,)), dense(4, 1), *between, dense(4, 2), dense(1, 3)]),
            **options,
        )

    model = hvd.distribute(make(hvd.SyncBatchNormalization, jit_compile=True), bucket_bytes=64)
    reference, data = make(keras.layers.BatchNormalization), regression(4 * SIZE)
    for _ in range(2):
        model.train_on_batch(*hvd.shard(data))
        reference.train_on_batch(*data)
    assert_same_weights(model, reference, 1e-5)
