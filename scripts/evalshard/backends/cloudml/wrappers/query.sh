#!/bin/sh
# Usage: query.sh where
#        query.sh context|quota|queues|tasks [CML_ARGUMENT...]
# Says how cml was found, or asks it one question that changes nothing. Arguments replace the usual ones.

. "$(dirname "$0")/common.sh"
case ${1:-} in
where) find_cml && echo "$cml_found" && exit ;;
context) usual="config current_context" ;;
quota) usual="resource quota list" ;;
queues) usual="queue list" ;;
tasks) usual="custom_train list" ;;
*) usage ;;
esac
shift
[ $# -gt 0 ] || set -- $usual
exec_cml "$@"
