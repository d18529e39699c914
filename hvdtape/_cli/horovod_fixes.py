"""The edits that let Horovod 0.28.1 build and run with current TensorFlow, gcc and Open MPI."""

from pathlib import Path
from typing import NamedTuple


class Fix(NamedTuple):
    path: str
    old: str
    new: str


_STREAM_HANDLE = """\
inline GpuStreamHandle AsGpuStreamValue(Stream* stream) {
  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);
}"""

FIXES = (
    # An opt-in, GPU-only XLA kernel, written against XLA internals that are gone.
    Fix(
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
        "",
    ),
    # TensorFlow no longer exports this function: a NCCL build would compile, then fail to import.
    Fix(
        "horovod/tensorflow/mpi_ops.cc",
        "// Forward declaration of AsGpuStreamValue",
        '#include "xla/stream_executor/stream.h"',
    ),
    Fix(
        "horovod/tensorflow/mpi_ops.cc",
        "GpuStreamHandle AsGpuStreamValue(Stream* stream);",
        _STREAM_HANDLE,
    ),
    # The same header by its old path.
    Fix(
        "horovod/tensorflow/mpi_ops.cc",
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"',
        "",
    ),
    # From gcc 13 on, the standard headers no longer bring these along.
    Fix(
        "horovod/common/common.h",
        "#include <functional>",
        "#include <cstdint>\n#include <functional>\n#include <stdexcept>",
    ),
    Fix(
        "horovod/common/group_table.h",
        "#include <mutex>",
        "#include <cstdint>\n#include <mutex>\n#include <string>",
    ),
    # gcc 14 rejects the assignment to these members, even in a template that is never used.
    Fix(
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h",
        "pointer const data_;\n  const size_type count_;",
        "pointer data_;\n  size_type count_;",
    ),
    # Open MPI 5 takes the `none` after a single-dash option for the program to run.
    Fix(
        "horovod/runner/mpi_run.py",
        "'-bind-to none', '-map-by slot'",
        "'--bind-to none', '--map-by slot'",
    ),
    # The same optimisation level without debug information, which slows the build.
    Fix("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
)


def apply_fixes(source: Path) -> None:
    """Edits an unpacked source package. Its hash was checked, so each text is there."""
    for fix in FIXES:
        file = source / fix.path
        before, after = file.read_text(encoding="utf-8").split(fix.old)
        file.write_text(before + fix.new + after, encoding="utf-8")
