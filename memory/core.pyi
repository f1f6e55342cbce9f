"""A buffer's layout, its views, and who last touched which bytes.

An allocation, and each distinct view of it, is a `Region` that remembers its last writer and the
readers since. Tasks of one strand run in order anyway, so which views overlap is asked only between
strands. A buffer's history belongs to the loop's thread while the buffer lives.
"""

import weakref
from collections.abc import Callable, Collection, Coroutine, Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypeAlias, TypeVar, final

from millstream.base.sites import Site
from millstream.memory.allocator import Allocator, Array, HostArray
from millstream.memory.history.byteset import ByteSet
from millstream.memory.history.extents import Extents
from millstream.memory.history.footprints import Footprint
from millstream.memory.history.marks import Mark
from millstream.memory.outline import Outline
from millstream.memory.pool.blocks import Block
from millstream.memory.pool.pool import Pool
from millstream.memory.read_only import Mirror, ReadOnly
from millstream.memory.spec import DType, Shape, Spec
from millstream.memory.views import Step

_Some = TypeVar("_Some")

@final
class Layout:
    """A spec with strides. Layouts are interned, so that keys made of them hash by identity."""

    shape: Shape
    dtype: DType
    strides: Shape
    contiguous: bool
    row_major: bool  # Whether its axes lie in memory in C order, if maybe with gaps or reversed.
    repeats: bool  # Whether two of its elements may be the same bytes, as in a broadcast.
    size: int
    nbytes: int
    padded: int  # The size of the pool block that holds it.
    # The bytes that it spans, relative to its first element. `low` is negative if a stride is.
    low: int
    high: int
    pattern: ByteSet | None  # See `patterned`.
    @property
    def spec(self) -> Spec: ...
    @property
    def arrangement(self) -> Hashable:
        """Equal for layouts with as many axes that are alike once `compacted` to lengths of 3."""

def layout_of(shape: Shape, dtype: DType, strides: Shape | None = None) -> Layout:
    """The layout with these strides, by default C order's."""

def patterned(pattern: ByteSet) -> Layout:
    """Stands for these bytes, the first of which is at 0. It serves only for a task's regions."""

class Strand:
    """Tasks that run one after another: all those of a stream, or a single one of a queue."""

    def attach(self, key: object, value: object) -> None:
        """For an observer or an executor: keep what it knows of the strand, by its own key."""

    def attached(self, key: object) -> Any: ...

class User(Strand):
    """A task, as memory sees it."""

    id: int  # Rises in submit order.
    done: bool
    def __init__(self, id: int, strand: Hashable) -> None: ...
    @property
    def strand(self) -> Strand:
        """Its lane, if that runs its tasks in order, and otherwise itself."""

    @property
    def spent(self) -> bool:
        """Whether no later task can need to know of it."""

_Access: TypeAlias = tuple[Any, Region, bool]  # A user, a region, and whether it writes that.

class Region:
    """Some bytes of an allocation."""

    writer: User | None
    readers: dict[Hashable, User]  # The latest of each strand, which implies the rest.
    marks: list[Extents[Mark]]  # The allocation's failed bytes: one list, shared by its regions.
    def bytes(self) -> ByteSet: ...
    def footprint(self) -> Footprint: ...
    def allocation(self) -> Storage: ...
    def accesses(self) -> list[_Access]:
        """The uses of every region that shares a byte with this one."""

@final
class Storage(Region):
    """All the bytes of an allocation."""

    layout: Layout | None  # None while the shape is unknown.
    shared: bool  # Whether it has been carved among several leases.
    last_users: list[User] | None  # Once a wrapped buffer is freed, its unfinished tasks.
    def __init__(self, layout: Layout | None) -> None: ...
    @property
    def nbytes(self) -> int | None: ...
    def region(self, layout: Layout, offset: int) -> Region:
        """Equal views share a region, so that a later use takes the place of an earlier one."""

    def wait_for(self, user: User) -> None:
        """Have every use of this new allocation come after `user`."""

    def hold(self, user: User) -> None:
        """Add a user that orders nothing, but during which the memory must not be reused."""

    def unfinished(self, where: Footprint | None = None) -> list[User]:
        """The users that have not ended. With `where`, only those that may touch those bytes."""

    def dissolve(self) -> None:
        """Break the cycles among the regions, so that they go without the garbage collector."""

@final
class Subregion(Region):
    """The bytes of one view."""

    layout: Layout
    offset: int
    def overlaps(self, other: Region) -> bool: ...

def conflicts(
    strand: Hashable, reads: tuple[Region, ...], writes: tuple[Region, ...]
) -> list[User] | None:
    """The users of other strands that these accesses must come after, finished or not."""

def record(user: User, reads: tuple[Region, ...], writes: tuple[Region, ...]) -> int:
    """Enter accesses that have just been through `conflicts`: all, or if it raises, none."""

class Lease:
    """Shared by a buffer and its views, and by no task: when it goes, the memory is freed."""

    owner: Owner | None  # None once it is freed.
    block: Block | None  # None while the size is unknown, and once the pool has it back.
    base: int  # The storage's place in the block's segment.
    storage: Storage
    aliases: Aliases | None
    settled: bool  # Whether it has its size, which no task is going to change.
    buffers: list[weakref.ref[Any]] | None  # If it is a list, each new buffer is added to it.
    def __init__(
        self, owner: Owner, returns: Returns | None, block: Block | None, storage: Storage
    ) -> None:
        """Once freed, it joins its pool's `returns`. Wrapped memory has none."""

    def free(self) -> None: ...

class BaseBlock:
    """Holds the fields of a `Block` that a launch uses."""

    segment: Any
    users: Sequence[User]  # Its last owner's tasks that had not ended when it was freed.
    # Its latest owner's. The array is kept, since the next owner often wants the same.
    layout: Layout | None
    array: Any
    site: Site | None

@final
class Returns:
    """Leases that have been freed, and that their pool has yet to collect. From any thread."""

    def take(self, spared_size: int = 0) -> Lease | None:
        """The latest, which then is the caller's alone.

        It passes over the latest few results of launches, if they are no larger than `spared_size`.
        """

@final
class Placed:
    """Where the elements of a known shape are. A task that holds it doesn't keep them allocated."""

    layout: Layout
    offset: int  # From the start of its storage.
    def __init__(self, layout: Layout, offset: int, array: Array) -> None: ...
    @property
    def array(self) -> Array: ...
    def resolve(self) -> Placed: ...

@final
class Pending:
    """The place of an output of unknown shape, or of a view of one."""

    outline: Outline
    def __init__(self, outline: Outline, place: Placed | None = None) -> None:
        """With a place, it is published already."""
    @property
    def is_published(self) -> bool:
        """Whether the output's producer has made its shape known, just before it ended."""
    def view(self, step: Step, outline: Outline) -> Pending: ...
    def steps(self) -> list[tuple[Step, Outline]]:
        """The views that lead here from the output, in order."""
    def resolve(self) -> Placed:
        """Apply the views to the published shape. Raises ShapeError if one doesn't fit it."""

@final
class DynamicOutput:
    """The producer's side of a buffer of unknown shape: `allocate`, write, then `publish`."""

    lease: Lease
    pending: Pending
    def __init__(self, owner: Owner, outline: Outline) -> None: ...
    def allocate(self, layout: Layout, site: Site) -> Array:
        """From the running task, which can't wait for memory. Raises OutOfMemoryError."""
    def publish(self, smaller: Layout | None = None) -> None:
        """Make the shape known: the one allocated, or a smaller one of its leading elements."""

class View:
    """A place in a lease. It indexes itself by ints and slices. A subclass does the rest."""

    lease: Lease
    layout: Layout | None
    offset: int  # From the start of its storage.
    pending: Pending | None
    """Set while `layout` is None. It stays so until the program has seen the shape, even if that is
    known, so that where a shape error is raised never depends on timing."""
    read_only: ReadOnly | None
    scalar: bool
    """Whether NumPy would have a scalar here, and not a 0-d array. While the number of axes is
    unknown, it says that this is a scalar if it turns out to have none."""
    def __init__(self, lease: Lease, layout: Layout | None, offset: int = 0) -> None: ...
    @property
    def region(self) -> Region: ...
    @property
    def array(self) -> Array:
        """The device's own array, which is made when it is first asked for."""

    def place(self) -> Placed | Pending: ...
    def region_of(self, layout: Layout, offset: int) -> Region: ...
    def at(self, layout: Layout, offset: int) -> Self:
        """Another view of the same allocation."""

    def settle(self, layout: Layout, offset: int, array: Array) -> None:
        """The program has seen its dynamic shape."""

    def __getitem__(self, key: object) -> Self: ...
    def __setitem__(self, key: object, values: object) -> None: ...
    def reshaped_plainly(self, shape: object) -> Self | None:
        """The view, if this is contiguous and the shape is a tuple of ints that fits."""
    @property
    def T(self) -> Self: ...
    def __array_ufunc__(
        self, ufunc: object, method: str, /, *inputs: object, **keywords: object
    ) -> Any: ...
    def __array_function__(
        self, function: object, types: Collection[type], args: object, keywords: object
    ) -> Any: ...

def unary_operator(name: str) -> Callable[[_Some], _Some]: ...
def binary_operators(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """The forward, reflected and in-place methods that call the op of this name."""

class Dependents:
    """The buffers that need something done when another buffer is written."""

    elements: list[weakref.ref[Any]]  # Those that are still views, and some that have gone.
    has_others: bool  # Whether a subclass may have any of other kinds.
    @property
    def any(self) -> bool: ...
    def keep_as_view(self, element: View) -> bool:
        """Add it to `elements`, unless those are too many."""

class Owner:
    """What a buffer asks of its device."""

    allocator: Allocator
    pool: Pool  # The device sets these two as it opens.
    reusable: Returns | None  # The pool's returns, if a launch may take from them.
    device: object  # As programs know it.
    dependents: Dependents
    @property
    def ops(self) -> Any:
        """Has each built-in op as an attribute. It is what `load_ops` first gave."""

    def load_ops(self) -> object: ...
    def check_thread(self) -> None: ...
    def read(self, buffer: Any) -> Coroutine[Any, Any, HostArray]: ...
    def lend(self, buffer: Any, write: bool, native: bool) -> AbstractAsyncContextManager[Any]: ...
    def copy(self, buffer: Any, device: object, out: Any) -> Any: ...
    def add_element(self, element: Any) -> None:
        """Give this view memory of its own before anything writes the bytes that it is over."""

    def add_mirror(self, mirror: Mirror) -> None:
        """Make the copy again after each write to its source."""

    def free(self, buffer: Any) -> None: ...
    def asked(self) -> None:
        """The program has asked for a dynamic shape, which tells how far the device has come."""

class Operator:
    """An op that a buffer's operators can launch without a call in Python."""

    arity: int  # A call with this many arguments has just its operands. Negative if there is none.

class Aliases:
    """Arrays over one lease's memory that the program's code has been given, and may have kept.

    Every view of an array keeps that array's base alive. So each call gets an array with a base of
    its own, and the memory has an alias for just as long as that base lives, wherever the code has
    hidden a view. Meanwhile the pool gives the memory to no other buffer.
    """

    def exist(self) -> bool: ...
    def remain(self) -> bool:
        """From the pool, which has the lease back: allow no more, and say if there are any."""

def watch(lease: Lease) -> Aliases | None:
    """The program's code is going to see the memory. None in a simulation of shapes alone."""

class Lent:
    """Some arrays as the program's code is to have them, and free to keep them.

    Each is an alias, unless its buffer was freed and a later task is to have the memory. Then it is
    a copy, with the same strides, that overlaps the other copies as the originals do.
    """

    def __init__(
        self, allocator: Allocator, arrays: Sequence[Any], watches: Sequence[Aliases | None]
    ) -> None:
        """`watches` has the `Aliases` of each array's lease, or None for what needs none."""

    def take(self) -> list[Any]:
        """The arrays, which this then no longer keeps alive."""

    def write_back(self, position: int) -> None: ...
    def is_shared(self, position: int) -> bool:
        """Whether the code may still have an array over the original's memory."""

class Lending:
    """Calls a user's kernel, as `call(*arrays, out=...)`, on arrays that are `Lent`."""

    def __init__(
        self,
        call: Callable[..., Any],
        allocator: Allocator,
        watches: Sequence[Aliases | None],
        written: Sequence[int] = (),
    ) -> None:
        """`watches` is for the arrays and then the outputs. It also changes those `written`."""

    def __call__(self, *arrays: Any, out: Any) -> Any: ...
