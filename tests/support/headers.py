"""Write files that our commands would refuse to write."""

from gguf_tools.container.reader import read_gguf
from gguf_tools.container.values import Value, natural
from gguf_tools.planning.plan import Plan, kept
from gguf_tools.tensors.from_gguf import sources_of
from gguf_tools.writing.write_plan import write_plans


def with_keys(source, target, keys):
    """A copy with these keys. None removes one."""
    file = read_gguf(source)
    changed = {key: it if it is None or isinstance(it, Value) else natural(it) for key, it in keys.items()}
    metadata = {key: value for key, value in (file.header.metadata | changed).items() if value}
    write_plans([{target: Plan(metadata, [kept(name, tensor) for name, tensor in sources_of(file).items()])}])
    return target
