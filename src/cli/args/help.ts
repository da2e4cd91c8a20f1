export const HELP = `Keeps SSH tunnels open, and fails over between destinations.

Usage:
  tunnelpool [flags] destination...
  tunnelpool check [--json] [--target host:port] [connection flags] destination...

A destination is [user@]host[:port], an ssh:// URL or a Host of ssh's configuration.
Several form one pool. check tries each once, and says how far it got.

Forwards:
  -L [addr:]port:host:port    listen here, and connect from a destination
  -R [addr:]port:host:port    listen on every destination, and connect from here
                              (in both, either side may be the path of a unix socket)
  -D [addr:]port              a SOCKS5 proxy here
  -R [addr:]port              a SOCKS5 proxy on every destination
  --http-connect [addr:]port  an HTTP CONNECT proxy here
  -g                          let other machines use forwards that give no addr
  --insecure-open-proxy       let a proxy serve other machines, open to all who reach it
  --replicas                  the destinations are alike, so any one's localhost will do

Connection:
  -i file                     a private key
  -l user, -p port            the user and the port
  -J host[,host]...           jump hosts
  -F file                     ssh's configuration file
  -o Key=Value                an option of ssh_config(5)
  -P tag                      a tag for the configuration's Match
  -b address                  the local address to connect from
  -c ciphers, -m macs         as in ssh
  -4, -6                      IPv4 or IPv6 only
  --tunnels MIN[:MAX]         tunnels to each destination; more open under load (1:4)
  --resume                    open connections outlive a lost one; runs Python on the host
  --resume-for SECONDS        the same, through an outage of up to this long (120)
  -N -T -n -a -k -x, -M 0     ignored: tunnelpool always behaves this way
  -M port, -C, -t, -2, ...    ignored with a warning, as is a final "sleep N"

Other:
  -f                          go to the background after the first attempt to log in
  -E file                     append the log to this file
  --status [addr:]port        serve /healthz, /readyz and /metrics
  --probe host:port           /readyz also needs a connection to this target; may be repeated
  --drain SECONDS             how long open connections have at a stop (5)
  --log-format text|json      json: one object on each line of the log, whose level is
                              debug, info, warn, error or fatal
  -q                          print only refusals, and the error that ends the command
  -v, -vv                     print every attempt and dial; add the debug log
  -h, --help, -V, --version

Environment:
  AUTOSSH_PIDFILE             a file to hold the process id
  AUTOSSH_LOGFILE             the same as -E
  AUTOSSH_GATETIME=0          keep trying even if the first login or a -R is refused

SIGHUP, unless stderr is a terminal, reads the keys and ssh's configuration again.
Exits 0 after SIGTERM or a passed check, 1 on a failure, and 2 on wrong usage.
`;
