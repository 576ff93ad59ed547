"""Reads and writes of resource variables, and the optimisers' fused updates."""

from tpusim.devices.builder.arrays import expand, require_same_shape, scatter
from tpusim.devices.builder.ops import Op
from tpusim.tf.lowering.ops.arithmetic import sqrt
from tpusim.tf.lowering.ops.indexing import combiner_of, gather_along, gather_nd, scatter_nd
from tpusim.tf.lowering.ops.slicing import assign_slice
from tpusim.tf.lowering.rules import Call, Family, require, require_rank, scalar
from tpusim.tf.lowering.values import Variable

family = Family("Variables")


def _read_as(c: Call, variable: Variable) -> Op:
    value = variable.read()
    require(value.dtype == c.dtype, f"it reads {c.node.dtypes[0]}, but the variable '{variable.name}' is {value.type}")
    return value


@family("ReadVariableOp", strings=True, variables=1)
def read(c: Call, variable: Variable) -> Op:
    return _read_as(c, variable)


@family("VarIsInitializedOp", strings=True, variables=1)
def is_initialised(c: Call, variable: Variable) -> Op:
    return c.result(variable.value is not None)


@family("VariableShape", strings=True, variables=1)
def shape(c: Call, variable: Variable) -> Op:
    return c.result(variable.read().shape)


@family("DisableCopyOnRead", strings=True, variables=1)
def hint(c: Call, variable: Variable) -> None:
    """Values are never written in place, so reads never copy."""


@family("AssignVariableOp", strings=True, variables=1)
def assign(c: Call, variable: Variable, value: Op) -> None:
    if isinstance(old := variable.value, Op):
        fits = old.dtype == value.dtype and (old.shape == value.shape or not c.get("validate_shape"))
        require(fits, f"cannot assign {value.type} to the variable '{variable.name}', which is {old.type}")
    variable.value = value


@family("AssignAddVariableOp", "AssignSubVariableOp", variables=1)
def increment(c: Call, variable: Variable, delta: Op) -> None:
    value = variable.read()
    require_same_shape(value, delta)
    variable.value = value + delta if c.node.op == "AssignAddVariableOp" else value - delta


@family("ResourceGather", strings=True, variables=1)
def gather(c: Call, variable: Variable, indices: Op) -> Op:
    batch_dims = c["batch_dims"] + indices.rank * (c["batch_dims"] < 0)
    return gather_along(c, _read_as(c, variable), indices, batch_dims, batch_dims)


@family("ResourceGatherNd", strings=True, variables=1)
def gather_coordinates(c: Call, variable: Variable, indices: Op) -> Op:
    return gather_nd(c, _read_as(c, variable), indices)


@family("ResourceScatterUpdate", strings=True, variables=1)
@family(*(f"ResourceScatter{kind}" for kind in ("Add", "Sub", "Mul", "Div", "Min", "Max")), variables=1)
def scatter_rows(c: Call, variable: Variable, indices: Op, updates: Op) -> None:
    value = variable.read()
    require_rank(value, 1)
    c.check_indices(indices, value.shape[0])
    if not updates.rank:
        updates = updates.broadcast_to((*indices.shape, *value.shape[1:]))
    variable.value = scatter(value, expand(indices, indices.rank), updates, combiner_of(c.node.op))


@family(*(f"ResourceScatterNd{kind}" for kind in ("Update", "Add", "Sub", "Min", "Max")), variables=1)
def scatter_coordinates(c: Call, variable: Variable, indices: Op, updates: Op) -> None:
    variable.value = scatter_nd(c, variable.read(), indices, updates, combiner_of(c.node.op))


@family("ResourceStridedSliceAssign", strings=True, variables=1)
def assign_part(c: Call, variable: Variable, begin: Op, end: Op, strides: Op, value: Op) -> None:
    variable.value = assign_slice(c, variable.read(), begin, end, strides, value)


def _state(gradient: Op, *variables: Variable) -> list[Op]:
    values = [variable.read() for variable in variables]
    require_same_shape(*values, gradient)
    return values


def _decayed(average: Op, sample: Op, decay: Op) -> Op:
    return average + (sample - average) * (1 - scalar(decay))


@family("ResourceApplyGradientDescent", variables=1)
def gradient_descent(c: Call, var: Variable, rate: Op, gradient: Op) -> None:
    (x,) = _state(gradient, var)
    var.value = x - scalar(rate) * gradient


@family("ResourceApplyMomentum", variables=2)
def momentum(c: Call, var: Variable, accumulator: Variable, rate: Op, gradient: Op, decay: Op) -> None:
    x, velocity = _state(gradient, var, accumulator)
    accumulator.value = velocity = velocity * scalar(decay) + gradient
    var.value = x - scalar(rate) * (gradient + velocity * scalar(decay) if c["use_nesterov"] else velocity)


@family("ResourceApplyKerasMomentum", variables=2)
def keras_momentum(c: Call, var: Variable, accumulator: Variable, rate: Op, gradient: Op, decay: Op) -> None:
    x, velocity = _state(gradient, var, accumulator)
    step = gradient * scalar(rate)
    accumulator.value = velocity = velocity * scalar(decay) - step
    var.value = x + (velocity * scalar(decay) - step if c["use_nesterov"] else velocity)


@family("ResourceApplyAdam", variables=3)
def adam(c: Call, var: Variable, first: Variable, second: Variable, *inputs: Op) -> None:
    (power1, power2, rate, beta1, beta2, epsilon), gradient = map(scalar, inputs[:-1]), inputs[-1]
    x, m, v = _state(gradient, var, first, second)
    first.value = m = _decayed(m, gradient, beta1)
    second.value = v = _decayed(v, gradient * gradient, beta2)
    direction = _decayed(m, gradient, beta1) if c["use_nesterov"] else m
    var.value = x - direction * (rate * sqrt(1 - power2) / (1 - power1)) / (sqrt(v) + epsilon)


@family("ResourceApplyAdaMax", variables=3)
def adamax(c: Call, var: Variable, first: Variable, second: Variable, *inputs: Op) -> None:
    (power1, rate, beta1, beta2, epsilon), gradient = map(scalar, inputs[:-1]), inputs[-1]
    x, m, v = _state(gradient, var, first, second)
    first.value = m = _decayed(m, gradient, beta1)
    second.value = v = (v * beta2).maximum(abs(gradient))
    var.value = x - rate / (1 - power1) * (m / (v + epsilon))


@family("ResourceApplyAdagrad", "ResourceApplyAdagradV2", variables=2)
def adagrad(c: Call, var: Variable, accumulator: Variable, rate: Op, *inputs: Op) -> None:
    gradient = inputs[-1]
    x, squares = _state(gradient, var, accumulator)
    if c["update_slots"]:
        accumulator.value = squares = squares + gradient * gradient
    var.value = x - gradient * scalar(rate) / (sqrt(squares) + scalar(inputs[0]) if inputs[1:] else sqrt(squares))


@family("ResourceApplyAdadelta", variables=3)
def adadelta(c: Call, var: Variable, of_gradients: Variable, of_steps: Variable, *inputs: Op) -> None:
    (rate, decay, epsilon), gradient = map(scalar, inputs[:-1]), inputs[-1]
    x, gradient_squares, step_squares = _state(gradient, var, of_gradients, of_steps)
    of_gradients.value = gradient_squares = _decayed(gradient_squares, gradient * gradient, decay)
    step = sqrt(step_squares + epsilon) / sqrt(gradient_squares + epsilon) * gradient
    of_steps.value = _decayed(step_squares, step * step, decay)
    var.value = x - step * rate


def _rms_step(var: Variable, squares: Variable, steps: Variable, mean: Op | None, inputs: tuple[Op, ...]) -> None:
    (rate, decay, inertia, epsilon), gradient = map(scalar, inputs[:-1]), inputs[-1]
    x, power, step = _state(gradient, var, squares, steps)
    squares.value = power = _decayed(power, gradient * gradient, decay)
    steps.value = step = step * inertia + gradient * rate / sqrt((power - mean * mean if mean else power) + epsilon)
    var.value = x - step


@family("ResourceApplyRMSProp", variables=3)
def rms_prop(c: Call, var: Variable, squares: Variable, steps: Variable, *inputs: Op) -> None:
    _rms_step(var, squares, steps, None, inputs)


@family("ResourceApplyCenteredRMSProp", variables=4)
def centred_rms_prop(c: Call, var: Variable, means: Variable, squares: Variable, steps: Variable, *inputs: Op) -> None:
    means.value = mean = _decayed(means.read(), inputs[-1], inputs[1])
    _rms_step(var, squares, steps, mean, inputs)
