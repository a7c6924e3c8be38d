# The schema's rates are AdamW's
name: adamw
