"""The agent in the sandbox. It sends its whole history each turn, and sleeps for each tool."""

import http.client
import json
import os
import sys
import time

system, task = sys.stdin.read().splitlines()
messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
while True:
    body = json.dumps({"messages": messages, "stream": True}).encode()
    connection.request("POST", "/v1/chat/completions", body, headers)
    lines = connection.getresponse().read().splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    text = "".join(delta.get("content") or "" for delta in deltas)
    reply = json.loads(text)
    if "result" not in reply:
        break
    time.sleep(reply["sleep"])
    messages.append({"role": "assistant", "content": text})
    messages.append({"role": "user", "content": json.dumps({"tokens": reply["result"]})})
