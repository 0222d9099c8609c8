"""The names of host events in the profiler that TensorFlow and JAX share. Most are patterns."""

# "dense/MatMul:MatMul", which is a node and its type.
TENSORFLOW_OP = r"^([\w.][\w./>-]*):([A-Z_]\w*)$"
# An eager op is asked for by name, and then runs in an event that has none.
EAGER_KERNEL = "EagerKernelExecute"
EAGER_REQUEST = "EagerLocalExecute: "
# Python's own calls, and bookkeeping that says nothing of the model.
NOISE = (
    r"^(\$|end: |ThreadpoolListener::|Memory(A|Dea)llocation$|Executor(State::|Propagate|Done)"
    r"|ThunkExecutor::|TFE_|ValidateInputType|Eager(Execute$|LocalExecute|CopyToDevice)"
    r"|KernelAndDevice)"
)
# With no accelerator, these only wait for ops on other threads, and would count that time again.
PLUMBING = (
    r"^(FunctionRun|PjitFunction\(|PJRT_|ParseArguments|Wait for|ScheduleWork|np\.asarray\("
    r"|(Prefetch|Parallel\w+)(Consume|Produce)$)|^[A-Z]\w*::"
)
# The host waits for an accelerator.
SYNCS = r"^(cu|hip)\w*Synchronize|BlockHostUntil|BlockUntilReady|::Await$|^np\.asarray\(jax"
# A launch that keeps the driver's name for the call. Others are named after their kernel.
DRIVER_CALL = "^(cu(da)?[A-Z]|hip[A-Z]|Mem(cpy|set))"
# The launch of a whole program on a TPU.
ENQUEUE_PROGRAM = "DoEnqueueProgram"
# The threads on which tf.data works ahead of the step.
PIPELINE_THREAD = "^tf_data_(?:iterator_resource|private|parallel|prefetch|map_and_batch)"
# A call of one of tf.data's functions, such as that of a `map`.
PIPELINE_CALL = "InstantiatedCapturedFunction::Run"
# A request to a stage of tf.data that works ahead.
PREFETCHER = r"^Iterator::(.*::)?Prefetch$"
# A stretch in which a thread works on one run of a function.
EXECUTOR_TURN = "ExecutorState::Process"
# The op that hands the step its next batch.
NEXT_BATCH = "IteratorGetNext"
# Events that show XLA's compiler at work.
COMPILING = r"^(?:XlaCompil|CpuCompiler|HloPass)"
# The ranges in which JAX compiles a function, and TensorFlow traces one.
PREPARING = r"^(?:backend_compile|tf\.function-graph_building)"
