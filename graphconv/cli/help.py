"""The texts of --help."""

from graphconv.problem.flags import FLAGS, Flag

_STATUSES = "Exits with 0 on success, 1 for a wrong result, 2 for bad input, 3 for a device fault."

OVERVIEW = f"""\
usage: graphconv COMMAND [FLAGS]

Convolution on any OpenCL device. It takes the lines that MIOpenDriver takes:

  graphconv conv -n 16 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -F 2 -t 1

Commands:
  conv, convfp32   Run, time and verify one convolution in float32
  convfp16         The same in float16
  convbfp16        The same in bfloat16
  convint8         The same in int8, forward only
  batch FILE       Run every distinct driver line of a log
  run MODEL.onnx   Run and time an ONNX model
  devices          List the OpenCL devices
  selftest         Check every kernel family on a device, and print a report
  cache            Show, export, import or clear tuning records and compiled kernels

Each command has its own --help. --version prints the version.
{_STATUSES}"""

BATCH = f"""\
usage: graphconv batch FILE [FLAGS]

Runs every distinct MIOpenDriver or graphconv line in FILE ("-" is standard input), and prints a
table. The program's name may be left out. Lines that cannot run get a notice, and do not stop
the others; operations other than convolution are counted. A log cannot make graphconv read or
write files: those flags count only when you give them here.

FLAGS override each line's own; "graphconv conv --help" lists them. For example:
  -n 2 -i 1 -S 0   A small batch, one run, and no search for the fastest solver
  --dry-run        Parse and plan; compile and run nothing
  --json           Print the results as a JSON list, in place of the table

{_STATUSES}"""

RUN = f"""\
usage: graphconv run MODEL.onnx [FLAGS]

Runs and times a model. Inputs that have no file are random, in the shape that the model declares,
with a batch of 1 if that is free. Repeat --input and --shape for each input. NAME= may be left out
if there is only one.

  --input NAME=FILE.npy      An input. A .npz file gives its array of that name
  --shape NAME=1x3x224x224   The shape of a random input
  --output FILE.npz          Write the outputs, by name
  --dtype TYPE               Run float32 as float16 or bfloat16
  --allow LIST               Opt-ins, such as winograd,tf32
  --tune                     Search for the fastest kernels first, and keep the records
  --device D                 "gpu", "cpu", an index or part of a name
  --dump-graph FILE          Write the plan: .html, .svg, .dot, .txt or .json
  --trace FILE               Write one call's timeline: .html, .json or .txt
  --json                     Print the report as JSON

{_STATUSES}"""

DEVICES = """\
usage: graphconv devices

Lists the OpenCL devices, marks the default, and shows each one's back ends or why it is unusable.
--device and GRAPHCONV_DEVICE take the index, "gpu", "cpu" or part of the name."""

SELFTEST = f"""\
usage: graphconv selftest [FLAGS]

Checks every kernel family, the queues and the reuse of memory against NumPy, times a few layers,
and prints a report to paste into a bug report. A failure or a crash does not stop the other checks.
The first run compiles about 60 programs, which takes a minute or two.

  --device D       "gpu", "cpu", an index or part of a name
  --backend NAME   Force a back end, such as portable
  --only NAME      One check, or a family such as gemm or runtime. It can be repeated
  --json           Print the report as JSON

{_STATUSES}"""

CACHE = """\
usage: graphconv cache [show]
       graphconv cache export FILE
       graphconv cache import FILE
       graphconv cache clear [records | kernels]

Shows or clears the tuning records and compiled kernels on disk, or carries the records to another
machine in one file. GRAPHCONV_CACHE_DIR moves the folder."""


def conv_help() -> str:
    theirs = "\n".join(_row(flag) for flag in FLAGS.values() if flag.short)
    ours = "\n".join(_row(flag) for flag in FLAGS.values() if not flag.short)
    return (
        "usage: graphconv {conv,convfp32,convfp16,convbfp16,convint8} [FLAGS]\n\n"
        f"MIOpenDriver's flags. Each takes a value, and the last repeat wins.\n{theirs}\n\n"
        f"graphconv's own flags.\n{ours}\n\n{_STATUSES}"
    )


def _row(flag: Flag) -> str:
    has_default = flag.short and not flag.is_path
    spelling = f"{flag.short} {flag.long}" if flag.short else flag.long
    if not flag.short and flag.parse:
        spelling += " FILE" if flag.is_path else " VALUE"
    return f"  {spelling:<26}{flag.help}" + (f" [{flag.default}]" if has_default else "")
