"""Holds a task's YAML to what has been seen of real ones."""

import os
import re

from .state import QUEUE

MOUNT = {"volume": str, "juiceFsCluster": str, "subPath": str, "mountPath": str, "readOnly": bool}
RESOURCE = {"resourcePriority": str, "resourceName": str, "resourceNumber": int}
SHAPE = {
    "jobName": str,
    "description": str,
    "accessType": str,
    "imageConfig": {"imageUrl": str, "imageCommand": str},
    "queueId": str,
    "priority": int,
    "preemptible": bool,
    "framework": str,
    "resourceConfigs": [{"nodeRole": str, "nodeNumber": int, "perNodeResourceSpec": RESOURCE}],
    "juiceFsMountConfigs": [MOUNT],
    "envConfigs?": [{"key": str, "value": str}],
    "retryConfig?": {"enableRetry": bool, "maxRetryTimes?": int, "policySets?": [str]},
    "tags?": [str],
}


def misshapen(value, shape, where):
    if type(value) is not (shape if isinstance(shape, type) else type(shape)):
        yield f"{where} has the wrong type"
    elif isinstance(shape, list):
        for item in value:
            yield from misshapen(item, shape[0], f"{where}[]")
    elif isinstance(shape, dict):
        keys = {key.rstrip("?"): inner for key, inner in shape.items()}
        yield from (f"{where}.{key} is required" for key in shape if key in keys and key not in value)
        for key, item in value.items():
            yield from misshapen(item, keys[key], f"{where}.{key}") if key in keys else [f"{where}.{key} is unknown"]


def faults_of(spec, state):
    if wrong := list(misshapen(spec, SHAPE, "spec")):
        return wrong
    if len(spec["resourceConfigs"]) != 1 or spec["resourceConfigs"][0]["nodeNumber"] != 1:
        return ["the stand-in runs one node"]
    resource, faults = spec["resourceConfigs"][0]["perNodeResourceSpec"], state.faults()
    image = r"[^@\s]+:[\w.-]+" + r"(@sha256:[0-9a-f]{64})?" * faults["takes_digests"]
    rules = {
        "jobName": re.fullmatch(r"[a-z0-9-]{1,63}", spec["jobName"]),
        "description": len(spec["description"].encode()) <= 500,
        "accessType": spec["accessType"] in ("PRIVATE", "PUBLIC"),
        "imageUrl": re.fullmatch(image, spec["imageConfig"]["imageUrl"]),
        "queueId": spec["queueId"] == QUEUE,
        "framework": spec["framework"] == "pytorch",
        "nodeRole": spec["resourceConfigs"][0]["nodeRole"] == "worker",
        "resourcePriority": resource["resourcePriority"] in ("GUARANTEED", "GUARANTEED_PUBLIC", "BEST_EFFORT_PUBLIC"),
        "preemptible": not (spec["preemptible"] and resource["resourcePriority"] == "BEST_EFFORT_PUBLIC"),
        "resourceName": resource["resourceName"] in faults["units"],
        "resourceNumber": resource["resourceNumber"] >= (4 if "cpu" in resource["resourceName"] else 1),
        "envConfigs": all(each["value"] for each in spec.get("envConfigs", ())),
    }
    for mount in spec["juiceFsMountConfigs"]:
        folder = state.on_volume(mount["subPath"], mount["juiceFsCluster"], mount["volume"])
        rules[f"subPath of {mount['mountPath']}"] = mount["subPath"].startswith("/") and os.path.isdir(folder)
    return [name for name, holds in rules.items() if not holds]
