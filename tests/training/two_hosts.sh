# Run in private network and host-name namespaces: add a second pair as another host, wire the two up, and run the arguments.
# The addresses are those reserved for documentation, and nothing outside the two namespaces can be reached.
set -e
hostname 192.0.2.1  # Gloo resolves the host's own name
unshare --net --uts sh -c 'hostname 192.0.2.2 && touch second.ready && exec sleep 600' &
second=$!
trap 'kill $second' EXIT
until [ -e second.ready ]; do sleep 0.05; done

ip link add wire type veth peer name wire netns $second
up='ip link set lo up && ip link set wire up && ip address add 192.0.2.$0/24 dev wire'
sh -c "$up" 1
nsenter --target $second --net sh -c "$up" 2

# horovodrun reaches the other host through `ssh OPTIONS HOST COMMAND`.
mkdir bin
cat >bin/ssh <<SCRIPT
#!/bin/sh
for command; do :; done
exec nsenter --target $second --net --uts sh -c "\$command"
SCRIPT
chmod +x bin/ssh
PATH="$PWD/bin:$PATH" "$@"
