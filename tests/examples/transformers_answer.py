"""Prints what transformers makes of a question, in float32 and greedily: python transformers_answer.py MODEL TEXT N"""

import json
import sys

import torch
import transformers

name, question, count = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
chat = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
prompt = inputs["input_ids"][0].tolist()
answer = model.generate(**inputs, max_new_tokens=int(count), do_sample=False)[0, len(prompt) :].tolist()
print(json.dumps({"prompt": prompt, "answer": answer, "text": tokenizer.decode(answer)}))
