"""The Rust around the generated functions: the choice of a path, the entry points and main."""

from shunter._codegen.rust import Rust
from shunter._export.bundle import CUT_SHORT, READ_FAILED, WRITE_FAILED, Bundle, escaped
from shunter._export.program import Program

_PARAMETERS = "inputs: *const *const u8, outputs: *const *mut u8"
_PRELUDE = """\
#![allow(unused, unused_comparisons, non_camel_case_types, clippy::all)]

#[repr(C, align(64))]
struct Aligned<T>(T);
"""


def _condition(program: Program) -> str:
    return f'#[cfg(target_arch = "{program.unit.arch}")] ' if program.unit.arch else ""


def _module(program: Program) -> str:
    text = program.render(Rust()).replace("unsafe fn run_", "pub unsafe fn run_")
    return f"{_condition(program)}mod {program.unit.name} {{\nuse super::Aligned;\n\n{text}\n}}\n"


def _call(program: Program) -> str:
    return f"{program.unit.name}::run_{program.unit.name}(inputs as _, outputs as _, arena, WEIGHTS.0.as_ptr() as _)"


def _choice(program: Program) -> str:
    features = filter(None, program.unit.features.split(","))
    test = " && ".join(f'std::is_x86_feature_detected!("{feature}")' for feature in features) or "true"
    return f"  {_condition(program)}if {test} {{\n    return {_call(program)};\n  }}\n"


def _main(bundle: Bundle) -> str:
    inputs = len(bundle.inputs)
    faults = "".join(f'      {fault} => return Err("{message}"),\n' for fault, message in bundle.faults.items())
    return f"""\
#[cfg(shunter_main)]
unsafe fn serve() -> Result<(), &'static str> {{
  use std::io::{{Read, Write}};
  static mut BUFFERS: Aligned<[u8; {bundle.buffer_bytes}]> = Aligned([0; {bundle.buffer_bytes}]);
  let sizes: [usize; {len(bundle.buffers)}] = {[size for _, size in bundle.buffers]};
  let base = std::ptr::addr_of_mut!(BUFFERS) as *mut u8;
  let tensors = {[start for start, _ in bundle.buffers]}.map(|start| base.add(start));
  let (mut stdin, mut stdout) = (std::io::stdin(), std::io::stdout());
  loop {{
    let mut begun = false;
    for n in 0..{inputs} {{
      let mut rest = std::slice::from_raw_parts_mut(tensors[n], sizes[n]);
      while !rest.is_empty() {{
        let count = stdin.read(rest).or(Err("{READ_FAILED}"))?;
        if count == 0 {{
          return if begun {{ Err("{CUT_SHORT}") }} else {{ Ok(()) }};
        }}
        rest = &mut rest[count..];
        begun = true;
      }}
    }}
    match shunter_run(tensors.as_ptr() as _, tensors.as_ptr().add({inputs})) {{
{faults}      _ => (),
    }}
    for n in {inputs}..sizes.len() {{
      stdout.write_all(std::slice::from_raw_parts(tensors[n], sizes[n])).or(Err("{WRITE_FAILED}"))?;
    }}
    stdout.flush().or(Err("{WRITE_FAILED}"))?;
{"" if bundle.reads_input else "    return Ok(());" + chr(10)}  }}
}}

#[cfg(shunter_main)]
fn main() {{
  if let Err(message) = unsafe {{ serve() }} {{
    eprintln!("{{message}}");
    std::process::exit(1);
  }}
}}
"""


def source(bundle: Bundle) -> list[bytes]:
    first, *wider = bundle.programs
    text = f"""{bundle.summary()}{_PRELUDE}
{"".join(map(_module, bundle.programs))}
pub const ARENA_BYTES: usize = {bundle.arena_bytes};
static mut ARENA: Aligned<[u8; ARENA_BYTES]> = Aligned([0; ARENA_BYTES]);

#[no_mangle]
pub unsafe extern "C" fn shunter_run_in({_PARAMETERS}, arena: *mut u8) -> i32 {{
{"".join(map(_choice, wider[::-1]))}  {_call(first)}
}}

#[no_mangle]
pub unsafe extern "C" fn shunter_run({_PARAMETERS}) -> i32 {{
  shunter_run_in(inputs, outputs, std::ptr::addr_of_mut!(ARENA) as _)
}}

{_main(bundle)}
static WEIGHTS: Aligned<[u8; {bundle.weights.size}]> = Aligned(*b"\\
"""
    return [text.encode(), *escaped(bundle.weights.block(), "\\x{:02x}", b"\\\n"), b'");\n']
