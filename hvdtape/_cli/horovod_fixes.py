"""The edits that let Horovod 0.28.1 build with current tools, and run safely on a cluster."""

import re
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
_GUARDED_THREAD = """\
std::thread([] {
          try {
            BackgroundThreadLoop(horovod_global);
          } catch (const std::exception& error) {
            LOG(WARNING) << "Horovod could not reach every worker: " << error.what();
            horovod_global.process_set_table.Get(0).Finalize(SHUT_DOWN_ERROR);
            global_gloo_context.Finalize();
            horovod_global.initialization_failed = true;
          }
        });"""
_FAIL_MESSAGES_UNDER_WAY = """\
if (NonOwningPtr<UnboundBuffer> buf{rx_.ubuf}) buf->signalException(ex);
  for (auto& op : tx_) {
    if (NonOwningPtr<UnboundBuffer> buf{op.ubuf}) buf->signalException(ex);
  }"""

_SEND_SECRET = """\
std::vector<std::string> headers;
      if (const char* secret = std::getenv("HOROVOD_STORE_SECRET")) {
        headers.push_back(std::string("Authorization: Bearer ") + secret);
      }
      http::Response response = request.send(method, body, headers);"""
_STORE = "horovod.runner.http.guarded"

ADDED_FILES = {
    f"horovod/runner/{target}": (Path(__file__).parents[1] / source).read_text(encoding="utf-8")
    for target, source in {
        "elastic/heartbeats.py": "_cli/added_to_horovod/driver.py",
        "http/guarded.py": "_cli/added_to_horovod/store.py",
        "mpirun.py": "_cli/added_to_horovod/mpirun.py",
    }.items()
}


def _in_runner(name: str, edits: dict[str, str]) -> list[Fix]:
    return [Fix(f"horovod/runner/{name}.py", old, new) for old, new in edits.items()]


# Every request to a store carries the job's secret, and a store listens only where it is sought.
_GUARDED_STORES = (
    Fix(
        "horovod/common/gloo/http_store.cc",
        "http::Response response = request.send(method, body);",
        _SEND_SECRET,
    ),
    *_in_runner(
        "http/http_server",
        {
            "from http.server import HTTPServer, SimpleHTTPRequestHandler": (
                f"from {_STORE} import GuardedHandler, HTTPServer, look_up"
            ),
            "(SimpleHTTPRequestHandler)": "(GuardedHandler)",
            "self.server.cache.get(scope, {}).get(key)": (
                "look_up(self.server.cache.get(scope, {}), key)"
            ),
            "handler_cls=RendezvousHandler):": "handler_cls=RendezvousHandler, host=''):",
            "addr, handler_cls, self": "(host, addr[1]), handler_cls, self",
            "def start_server(self):": "def start_server(self, host=''):",
            "addr, KVStoreHandler, self": "(host, addr[1]), KVStoreHandler, self",
        },
    ),
    *_in_runner(
        "http/http_client",
        {
            "import codec": f"import codec\nfrom {_STORE} import credentials",
            "Request(url)": "Request(url, headers=credentials())",
            "Request(url, data": "Request(url, headers=credentials(), data",
        },
    ),
    *_in_runner(
        "launch",
        {
            "def _run(args):": (
                f"def _run(args):\n    from {_STORE} import make_secret\n    make_secret()"
            ),
            ".start_server()": ".start_server(driver_ip)",
        },
    ),
    *_in_runner(
        "gloo_run",
        {
            "from horovod.runner.util.remote import": f"from {_STORE} import SECRET,",
            "is_exportable(key)": "is_exportable(key) and key != SECRET",
            "rendezvous.start()": "rendezvous.start(host=server_ip)",
            "    global_rendezv_port = rendezvous.start(handler)\n": "",
            "get_driver_ip(nics)": (
                "get_driver_ip(nics)\n"
                "    global_rendezv_port = rendezvous.start(handler, server_ip)"
            ),
            ".start_server()": ".start_server(server_ip)",
        },
    ),
)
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
    # This compares one float16's value with another's bits. Assignment is skipped if they match,
    # so a sum would silently lose terms.
    Fix("third_party/gloo/gloo/types.h", "return !(*this == rhs.x);", "return x != rhs.x;"),
    # A worker that is lost while the others meet would make all of them abort.
    Fix(
        "horovod/common/operations.cc",
        "std::thread(BackgroundThreadLoop, std::ref(horovod_global));",
        _GUARDED_THREAD,
    ),
    Fix(
        "horovod/common/operations.cc",
        "horovod_global.initialize_flag.clear();",
        "horovod_global.initialize_flag.clear(); horovod_global.initialization_failed = false;",
    ),
    # Without this, a worker that has noticed a loss keeps its connections open, and the workers
    # that wait for it learn nothing until Gloo's timeout.
    Fix(
        "horovod/common/gloo/gloo_context.cc",
        "global_ctx = global_context.ctx;",
        "global_ctx = global_context.ctx; enabled_ = true;",
    ),
    # The same wait follows when a connection breaks in the middle of a message.
    Fix(
        "third_party/gloo/gloo/transport/tcp/pair.cc",
        "// Loop through pending send operations.",
        _FAIL_MESSAGES_UNDER_WAY,
    ),
    Fix(
        "horovod/runner/gloo_run.py",
        "from horovod.runner.elastic.driver import ElasticDriver\n"
        "from horovod.runner.elastic.rendezvous import create_rendezvous_handler",
        "from horovod.runner.elastic.heartbeats import ElasticDriver, create_rendezvous_handler",
    ),
    *_GUARDED_STORES,
    # A SIGTERM would end this shell, and leave the job running.
    Fix(
        "horovod/runner/mpi_run.py",
        "os.execve('/bin/sh', ['/bin/sh', '-c', mpirun_command], env)",
        "from horovod.runner import mpirun; mpirun.run(mpirun_command, env, impi_or_mpich)",
    ),
    # Open MPI 5 misreads these with one dash, or drops them in silence. Version 4 takes both.
    *(
        Fix("horovod/runner/mpi_run.py", old, re.sub(r"(?<!\w)-(?=\w)", "--", old))
        for old in (
            "'-mca pml ob1', '-mca btl ^openib'",
            "'-bind-to none', '-map-by slot'",
            "'-mca plm_rsh_args",
            "'-mca btl_tcp_if_include",
            "'-mca plm_rsh_no_tree_spawn",
            "'-mca plm_rsh_num_concurrent",
        )
    ),
    # The same optimisation level without debug information, which slows the build.
    Fix("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
)


def apply_fixes(source: Path) -> None:
    """Edits an unpacked source package. Its hash was checked, so each text is there."""
    for path, text in ADDED_FILES.items():
        (source / path).write_text(text, encoding="utf-8")
    for fix in FIXES:
        file = source / fix.path
        before, after = file.read_text(encoding="utf-8").split(fix.old)
        file.write_text(before + fix.new + after, encoding="utf-8")
