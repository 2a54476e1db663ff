"""A stand-in for `cml` and the JuiceFS tool, written from public notes on them. It proves nothing of the real ones.

It shares no code with evalshard. Its state is a folder:

    faults.json     what to inject; see FAULTS in state.py
    calls.jsonl     every command line that it was given
    tasks/<id>/     spec.json, state.json, the pod's log, and `order`, which tells the pod to stop
    volumes/<cluster>/<volume>/
"""
