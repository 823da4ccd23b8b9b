"""SGLang: its tokenizer manager and scheduler. `hooks` lists every place where we enter it."""
