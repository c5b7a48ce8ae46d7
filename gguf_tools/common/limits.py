"""Limits on input, far above what real files hold. Past them a file is refused before anything is allocated."""

MAX_HEADER_BYTES = 256 << 20
MAX_JSON_BYTES = 256 << 20
MAX_SETTINGS_BYTES = 8 << 20  # of a file that a person writes: tags, types, a template, a profile, a recipe
MAX_PATTERNS = 1 << 14
MAX_PATTERN_LENGTH = 1 << 14
MAX_PATTERN_SECONDS = 5
MAX_TENSORS = 1 << 21
MAX_KEYS = 1 << 16
MAX_ARRAY_ITEMS = 1 << 24
MAX_STRING_BYTES = 64 << 20
MAX_NAME_BYTES = 1 << 16
MAX_NESTING = 8
MAX_RANK = 8
MAX_ROW_LENGTH = 1 << 26
MAX_ALIGNMENT = 1 << 20
MAX_DIMENSION = 1 << 22
MAX_LAYERS = 1 << 16
