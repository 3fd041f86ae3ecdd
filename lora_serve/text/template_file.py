"""The operator's own chat template: `--chat-template FILE`."""

from pathlib import Path

from lora_serve.errors import AdapterError, ConfigError
from lora_serve.sandbox.templates import check_trusted_template


def read_chat_template(path: str) -> str:
    """Return the template in a Jinja file, or raise a `ConfigError` that says what is wrong."""
    if "{{" in path or "{%" in path:
        raise ConfigError("chat_template must be a file's path; save the template in one")
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"chat_template: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"chat_template: {path} is not UTF-8 text; save it as that") from None
    if path.lower().endswith(".json"):
        raise ConfigError(f"chat_template: {path} is JSON; save its template in a Jinja file")
    if "{{" not in template:
        raise ConfigError(f"chat_template: {path} is no template, since it prints no message")
    try:
        check_trusted_template(template)
    except AdapterError as error:
        raise ConfigError(f"chat_template: in {path}, {error}") from None
    return template
