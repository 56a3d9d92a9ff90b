#!/usr/bin/env bash
# Starts a command once for each card, on one node or many. docs/scaling.md has examples.
set -euo pipefail

usage() {
  cat <<'END'
usage: launch.sh [OPTION ...] [--] COMMAND [ARGUMENT ...]

  --launcher msrun|mpirun  [msrun] Run this script on every node for msrun, and on the first only for mpirun.
  --ranks_per_node N       [MA_NUM_GPUS, or the cards in ASCEND_RT_VISIBLE_DEVICES, or all cards]
  --hosts A,B,...          [VC_WORKER_HOSTS, or Slurm's nodes] mpirun needs them for several nodes.
  --nodes N                [MA_NUM_HOSTS, or the number of hosts, or 1]
  --node_rank N            [VC_TASK_INDEX, or SLURM_NODEID]
  --master_addr HOST       [the first host]
  --master_port PORT       [a free one on one node; otherwise one from the Slurm job's number, or 8118]
  --host_timeout SECONDS   [600] How long to wait for --master_addr to resolve, and for a lost node before a restart.
  --max_restarts N         [0] Start a job that has failed again, on all nodes. Training resumes its newest checkpoint.
  --stuck_after SECONDS    [60] The least silence after which a rank is named as stuck and the job ends; 0 is never.
  --log_dir DIR            [logs/<date, time and port>] For msrun, which writes a file for each rank.
  --launcher_arg ARG       Passed on to the launcher, as in --launcher_arg=--bind_core=True. May be repeated.
  --print                  Print the variables and the launcher's command line, and start nothing.
END
}

fail() {
  printf 'error: %s\n' "$*" >&2
  exit 2
}

require_number() { # option, value, least value
  [[ $2 =~ ^(0|[1-9][0-9]{0,5})$ ]] && (($2 >= $3)) || fail "--$1 must be a whole number from $3 up, and it is '$2'."
}

count_items() { # of a list with commas
  local items
  IFS=, read -ra items <<<"$1"
  echo "${#items[@]}"
}

resolves() { # by the call that msrun makes
  "$python" -c 'import socket, sys; socket.getaddrinfo(sys.argv[1].strip("[]"), None)' "$1" 2>/dev/null
}

await_name() { # host, seconds
  local deadline=$((SECONDS + $2))
  if resolves "$1"; then return; fi
  echo "Waiting up to $2 s for the name $1 to resolve." >&2
  until sleep 1 && resolves "$1"; do
    ((SECONDS < deadline)) || fail "The name $1 did not resolve in $2 s. Check that the first node is up, pass its address as --master_addr, or raise --host_timeout."
  done
}

launcher=msrun ranks_per_node='' hosts='' nodes='' node_rank='' master_addr='' master_port='' log_dir='' print=''
host_timeout=600 max_restarts=0 stuck_after=60 launcher_args=()
while [[ ${1-} == -* ]]; do
  word=$1 option=${1%%=*}
  shift
  case $option in
    --) break ;;
    -h | --help) usage && exit ;;
    --print) print=1 && continue ;;
    --launcher | --launcher_arg | --ranks_per_node | --hosts | --nodes | --node_rank | --master_addr | --master_port | --host_timeout | --log_dir) ;;
    --max_restarts | --stuck_after) ;;
    *) fail "The option $option is unknown. See --help." ;;
  esac
  if [[ $word == *=* ]]; then
    value=${word#*=}
  else
    (($#)) || fail "$option needs a value."
    value=$1
    shift
  fi
  if [[ $option == --launcher_arg ]]; then launcher_args+=("$value"); else printf -v "${option#--}" %s "$value"; fi
done
(($#)) || fail "There is no command to start. See --help."
[[ $launcher == msrun || $launcher == mpirun ]] || fail "--launcher must be msrun or mpirun, and it is '$launcher'."
python=python
command -v python >/dev/null || python=python3
if [[ $1 == *.py ]]; then set -- "$python" "$@"; fi
for program in "$launcher" "$1"; do
  [[ $print ]] || command -v -- "$program" >/dev/null || fail "$program was not found. Activate its environment, or install it."
done

# The topology: flags first, then ModelArts and Volcano, then Slurm.
hosts=${hosts:-${VC_WORKER_HOSTS-}}
if [[ ! $hosts && ${SLURM_JOB_NODELIST-} ]]; then
  hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd,) || fail "scontrol cannot list the job's nodes. Pass --hosts."
fi
if [[ ! $nodes && ${MA_NUM_HOSTS-} ]]; then nodes=$MA_NUM_HOSTS; fi
if [[ ! $nodes && $hosts ]]; then nodes=$(count_items "$hosts"); fi
nodes=${nodes:-1}
require_number nodes "$nodes" 1

ranks_per_node=${ranks_per_node:-${MA_NUM_GPUS-}}
if [[ ! $ranks_per_node && ${ASCEND_RT_VISIBLE_DEVICES-} ]]; then ranks_per_node=$(count_items "$ASCEND_RT_VISIBLE_DEVICES"); fi
if [[ ! $ranks_per_node ]]; then
  cards=(/dev/davinci[0-9]*)
  [[ -e ${cards[0]} ]] || fail "This node has no card. Pass --ranks_per_node to start CPU ranks."
  ranks_per_node=${#cards[@]}
fi
require_number ranks_per_node "$ranks_per_node" 1

if ((nodes == 1)); then
  node_rank=${node_rank:-0} master_addr=${master_addr:-127.0.0.1}
  master_port=${master_port:-$("$python" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')}
else
  node_rank=${node_rank:-${VC_TASK_INDEX:-${SLURM_NODEID-}}} master_addr=${master_addr:-${hosts%%,*}}
  if [[ $launcher == mpirun ]]; then node_rank=${node_rank:-0}; fi
  [[ $node_rank ]] || fail "With $nodes nodes, each needs its --node_rank."
  [[ $master_addr ]] || fail "With $nodes nodes, pass --master_addr or --hosts."
  if [[ ! $master_port && ${SLURM_JOB_ID-} =~ ^[1-9][0-9]*$ ]]; then master_port=$((20000 + SLURM_JOB_ID % 10000)); fi
  master_port=${master_port:-8118}
fi
require_number node_rank "$node_rank" 0
require_number master_port "$master_port" 1
require_number host_timeout "$host_timeout" 0
require_number max_restarts "$max_restarts" 0
require_number stuck_after "$stuck_after" 0
((node_rank < nodes)) || fail "--node_rank is $node_rank, and the $nodes node(s) are counted from 0."
((master_port < 65536)) || fail "--master_port must be below 65536, and it is $master_port."

defaults=(
  GLOG_v=3                                  # MindSpore's errors only
  HCCL_CONNECT_TIMEOUT=6000                 # ranks wait for each other through long compiles
  HCCL_EXEC_TIMEOUT=6000                    # and in a collective, for one that fills a cache, previews or saves
  MS_ASCEND_CHECK_OVERFLOW_MODE=INFNAN_MODE # overflow must show in the gradients
  MS_DEV_ENABLE_KERNEL_PACKET=on            # fusion for dynamic shapes
  MS_ENABLE_NUMA=0
  MS_MEMORY_STATISTIC=0
)
unset MINDONE_OPENSORA_PULSE # of a rank that has called this script
for setting in "${defaults[@]}"; do
  name=${setting%%=*}
  export "$name=${!name-${setting#*=}}"
  if [[ $print ]]; then printf '%s=%q\n' "$name" "${!name}"; fi
done
if [[ ${MA_NUM_HOSTS-} && ${RANK_TABLE_FILE-} ]]; then
  if [[ ${RANK_ID-} && ${ASCEND_DEVICE_ID:-0} != 0 ]]; then
    echo "ModelArts runs this script once for each card. The run for card 0 starts all ranks of this node." >&2
    exit
  fi
  echo "Unsetting ModelArts' RANK_TABLE_FILE, which clashes with $launcher's own networking." >&2
  unset RANK_TABLE_FILE RANK_SIZE RANK_ID ASCEND_DEVICE_ID
fi

if [[ $launcher == msrun ]]; then
  log_dir=${log_dir:-logs/$(date +%Y%m%d-%H%M%S)-$master_port} # msrun would overwrite the logs of a job begun in the same second
  start=(msrun "--worker_num=$((nodes * ranks_per_node))" "--local_worker_num=$ranks_per_node" "--node_rank=$node_rank")
  start+=("--master_addr=$master_addr" "--master_port=$master_port" "--log_dir=$log_dir" --join=True)
  # msrun takes any other command for a Python script.
  if [[ $1 != python && $1 != python3 ]]; then set -- "$python" -c 'import os, sys; os.execvp(sys.argv[1], sys.argv[1:])' "$@"; fi
else
  ((node_rank == 0)) || fail "mpirun reaches the other nodes by itself, so run it on the first node only."
  if ((nodes == 1)); then hosts=localhost; fi
  (($(count_items "$hosts") == nodes)) || fail "mpirun needs the names of all $nodes nodes in --hosts."
  # CPU ranks start a scheduler there. Under MindSpore's own names, the address would keep cards from joining by MPI.
  export MINDONE_OPENSORA_SCHED_HOST=$master_addr MINDONE_OPENSORA_SCHED_PORT=$master_port
  unset MS_SCHED_HOST MS_SCHED_PORT
  export MINDONE_OPENSORA_LAUNCH= # each attempt sets it
  start=(mpirun -n "$((nodes * ranks_per_node))" --host "${hosts//,/:$ranks_per_node,}:$ranks_per_node" --bind-to none)
  if ((EUID == 0)); then start+=(--allow-run-as-root); fi
  # Other nodes get only the variables that are named. mpirun reads their values, so no token is on a command line.
  for name in $(compgen -e); do
    case $name in
      HCCL_IF_IP | MS_WORKER_IP) continue ;; # this node's own address
      PATH | LD_* | PYTHON* | GLIBC_TUNABLES | LANG | LC_* | TZ | XDG_CACHE_HOME | OPENSORA_* | MINDONE_OPENSORA_*) ;;
      GLOG_* | MS_* | ASCEND_* | HCCL_* | ACLNN_* | ATB_* | TE_* | TBE_* | TOOLCHAIN_HOME) ;;
      OMP_* | OPENBLAS_* | ONEDNN_* | DNNL_* | OPENCV_* | TOKENIZERS_* | RAYON_* | TQDM_*) ;;
      HF_* | HUGGING* | MODELSCOPE_* | WANDB_* | SWANLAB_* | DO_NOT_TRACK) ;;
      AWS_* | FSSPEC_* | CAPTION_API_KEY) ;;
      *_proxy | *_PROXY | SSL_CERT_* | *_CA_BUNDLE | NETRC) ;;
      *) continue ;;
    esac
    start+=(-x "$name")
  done
  for word in "$@"; do
    [[ $word != : ]] || fail "mpirun would take the argument ':' for the start of another command. Use msrun."
  done
fi
start+=(${launcher_args[@]+"${launcher_args[@]}"} "$@")
if [[ $print ]]; then
  printf '%q ' "${start[@]}"
  echo
  exit
fi

# msrun looks the first host up once, and on Kubernetes a pod's name appears only after that pod has started.
if [[ $launcher == msrun ]] && ((nodes > 1)); then
  trap 'exit 143' TERM # a container's first process ignores signals that it has no trap for
  await_name "$master_addr" "$host_timeout"
fi

# From here on Python runs the launcher, passes on signals, watches the ranks and restarts them.
rules=("--nodes=$nodes" "--node_rank=$node_rank" "--ranks=$((nodes * ranks_per_node))" "--hosts=$hosts")
rules+=("--master_addr=$master_addr" "--port=$master_port" "--host_timeout=$host_timeout")
rules+=("--max_restarts=$max_restarts" "--stuck_after=$stuck_after")
if [[ $launcher == msrun ]]; then rules+=("--log_dir=$log_dir"); fi
exec "$python" -c 'import sys
sys.path[0] = sys.argv.pop(1)  # the package beside this script, or else the installed one, and no file of the user
from mindone_opensora.parallel.supervision.node import main
sys.exit(main(sys.argv[1:]))' "$(dirname -- "$(readlink -f -- "$0")")/.." "${rules[@]}" -- "${start[@]}"
