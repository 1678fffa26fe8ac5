/*
 * One primary that loses data, and three instances. See docs/maintainers/model.md.
 *
 * Each step is one script or one local act. No step is urgent, so an instance that takes none
 * for a while is cut off in silence.
 */

#include "rules.h"

mtype:rule = {
  none,
  checkRecord, checkProcess, announce, stillMember, lateToPrune, publishJoins, mergeReply,
  awaitRecord, awaitMemory, keepAwaited, discard, putBack, revoke, putBackFirst, quietFloor, drain,
  wholeRoster, unbroken, sameProcess, awaitAbsent, awaitLonger, doubt, cap, earlyEnd, timeLimit,
  noFreeze, noDeletion, steadyClock, noStranger, leaseIsKnown
};

#ifndef FAULTS
#define FAULTS 2
#endif

/* In ticks, which keep only the order of 2 s, the module's ttl, 30 s, and a ttl above that. */
#define FLOOR 1
#define SHORT 2
#define CAP   3
#define LONG  4

/* A and B contend for one lock. C takes none, but remembers, returns and is awaited. */
#define C 2

/* A roster is a set of bits: one for each instance, and one for A's longer lease. */
#define LONGER       8
#define NAME(i)      (1 << i)
#define ENTRIES(i)   (i == A -> NAME(A) | LONGER : NAME(i))
#define OWN(i)       (longer -> ENTRIES(i) : NAME(i))
#define LONGEST(set) ((set) & LONGER -> CAP : ((set) -> SHORT : 0))
#define TTL(i)       (i == A && longer -> LONG : SHORT)

mtype:state = { missing, stale, quiet, open };
mtype:trust = { nothing, doubtful, trusted };
mtype:wire = { unborn, live, lagging, closed, silent, gone };

/* The server */
mtype:state record = open;
mtype:trust evidence = nothing; /* of the roster before the loss */
byte age, roster, awaited;
bool floorDropped;
byte lease[3];
byte restored; /* holders that were put back beside another grant. Alone, their rank decides nothing */

/* The instances */
mtype:wire link[3] = unborn;
bool current[3]; /* the epoch that it names is the server's */
bool whole[3];   /* subscribed without a break since it had the whole roster */
byte memory[3];
byte inbox[3];   /* joins that are published, and not yet read */
byte reply[3];   /* a roster that is sent, and not yet read */
byte left[3];    /* its own count of its lease. At 0 it has been told */
bool inside[3];  /* it has entered on its grant */
bool longer;     /* A has begun to use its longer lease */

/* For the assumption about strangers: what memory and roster would be if no holder were forgotten. */
byte heard[3], heardByAny;

byte faults;
/* Scratch, which rests at these values between steps and so adds no states. */
byte j = 3, k = 3, joins, waited;
bool oneHolder = true, keepsLock = true, resumes = true;

#define RUNNING(i) (link[i] != gone)
#define JOINED(i)  (link[i] != gone && link[i] != unborn)

inline stop(i) { left[i] = 0; inside[i] = false; restored = restored & ~NAME(i) }

inline tick() {
  for (j : A .. C) {
    if :: lease[j] -> lease[j]-- :: else fi;
    if
    :: left[j] > 1 -> left[j]--
    :: left[j] == 1 && HAS(noFreeze) -> stop(j)
    :: else
    fi
  }
  if :: record == quiet && age < CAP -> age++ :: else fi
}

/* ---- Memories of the roster ---- */

#define HELD ((left[A] -> OWN(A) : 0) | (left[B] -> OWN(B) : 0))

inline remember(i, entries) {
  memory[i] = entries;
  heard[i] = entries | (heard[i] & HELD);
  reply[i] = 0
}

inline hear(i, entries) {
  memory[i] = memory[i] | entries;
  heard[i] = heard[i] | entries;
  if :: reply[i] && HAS(mergeReply) -> reply[i] = reply[i] | entries :: else fi
}

inline catchUp(i) { hear(i, inbox[i]); inbox[i] = 0; link[i] = live }

inline publish(entries) {
  for (j : A .. C) {
    if
    :: link[j] == live -> hear(j, entries)
    :: link[j] == lagging -> inbox[j] = inbox[j] | entries
    :: else
    fi
  }
}

/* ---- Heartbeats and the quiet period ---- */

inline beginEpoch() {
  evidence = (record == stale -> trusted : nothing);
  heardByAny = roster;
  roster = (HAS(awaitRecord) -> roster : 0);
  awaited = roster;
  record = quiet;
  for (j : A .. C) { current[j] = false }
}

/* Only a round trip on the subscription, after the flush, shows that no join is still on its way. */
#define HEARD_ALL(i) (whole[i] && (current[i] && link[i] == live || !HAS(drain)))

inline heartbeatScript(i) {
  if :: record == missing || record == stale -> beginEpoch() :: else fi;
  joins = OWN(i) & ~roster;
  if
  :: record == quiet ->
    awaited = awaited | joins | (HAS(awaitMemory) -> memory[i] & ~roster : 0);
    roster = roster | awaited;
    heardByAny = heardByAny | heard[i] | OWN(i);
    floorDropped = floorDropped || HEARD_ALL(i);
    if
    :: current[i] || link[i] == unborn
    :: else -> evidence = (link[i] == silent && evidence != trusted -> doubtful : trusted)
    fi
  :: else -> roster = roster | joins
  fi;
  if :: HAS(publishJoins) -> publish(joins) :: else fi;
  joins = 0
}

inline heartbeat(i) {
  heartbeatScript(i);
  if :: !current[i] && !inside[i] && HAS(discard) -> stop(i) :: else fi;
  current[i] = true;
  link[i] = (link[i] == lagging -> lagging : live);
  whole[i] = whole[i] || record == open || !HAS(wholeRoster);
  remember(i, roster);
  if :: !HAS(keepAwaited) -> memory[i] = roster & ~awaited | OWN(i) :: else fi
}

#define MAY_RECLAIM(i) (record == quiet && current[i] && (awaited & ENTRIES(i)))

inline reclaim(i) {
  if
  :: inside[i] && HAS(putBack) ->
    lease[i] = left[i];
    if :: lease[1 - i] -> restored = restored | NAME(i) :: else fi
  :: else
  fi;
  if :: HAS(earlyEnd) -> awaited = awaited & ~ENTRIES(i) :: else fi
}

#define LEASE_OF(set) LONGEST(HAS(awaitLonger) -> set : set & ~LONGER)
#define IN_DOUBT      (evidence == doubtful && age < LONGEST(roster))
#define MAY_OPEN (record == quiet \
  && (age >= FLOOR || floorDropped || !HAS(quietFloor)) \
  && (!awaited || age >= LEASE_OF(awaited) && HAS(timeLimit) || !HAS(awaitAbsent)) \
  && (!IN_DOUBT || !HAS(doubt)))

/* A stranger stayed away for the whole floor, and neither the record nor any returning instance knew of its lease. */
#define UNHEARD(i)  ((HAS(leaseIsKnown) -> OWN(i) : NAME(i)) & ~heardByAny)
#define STRANGER(i) (UNHEARD(i) && age >= FLOOR && !IN_DOUBT)

inline forgetQuiet() { age = 0; awaited = 0; floorDropped = false; evidence = nothing; heardByAny = 0 }

inline endQuiet() {
  for (j : A .. C) {
    if :: STRANGER(j) && HAS(noStranger) -> stop(j) :: else fi;
    /* Whoever was not seen in this epoch is pruned. */
    if :: !current[j] -> roster = roster & ~(awaited & ENTRIES(j)) :: else fi
  }
  record = open;
  forgetQuiet()
}

/* ---- The lock ---- */

/* A recent heartbeat shows that it has not been pruned since. It shows nothing about a loss. */
#define LISTED(i) (record == open && HAS(stillMember) -> roster : memory[i])
#define MEMBER(i) (!(OWN(i) & ~LISTED(i)) || !HAS(announce))
#define COUNTS(i) (i != C && current[i] && MEMBER(i))
/* A claim that asks again finds its own grant, unless that is taken back. */
#define TAKEN_BACK(i) (lease[i] && (record == quiet || lease[1 - i]) && HAS(revoke))
#define FREE(i)       (!lease[1 - i] || lease[i] && !TAKEN_BACK(i))

inline grant(i) {
  lease[i] = TTL(i);
  left[i] = (TTL(i) > CAP && HAS(cap) -> CAP : TTL(i))
}

/* A renewal revokes the surplus. The other grant may be the later one, so only having been put back saves it. */
inline rank(i) {
  keepsLock = record == quiet || !lease[1 - i] || (restored & NAME(i)) && HAS(putBackFirst);
  assert(keepsLock)
}

/* ---- Faults ---- */

#define FAULT(possible) faults < FAULTS && (possible) -> faults++

inline disconnect(i, how) { link[i] = how; inbox[i] = 0; reply[i] = 0 }

inline vanish(i) {
  stop(i);
  disconnect(i, gone);
  current[i] = false; whole[i] = false; memory[i] = 0; heard[i] = 0
}

inline dropKey() { lease[A] = 0; lease[B] = 0; restored = 0 }

inline lose(remains, noticed) {
  record = remains;
  forgetQuiet();
  for (j : A .. C) { current[j] = current[j] && !noticed }
}

inline wipe() { lose(missing, HAS(checkRecord)); roster = 0; dropKey() }

/* A proxy that keeps the sockets open counts as silent: the subscriptions only seem unbroken. */
inline replaceProcess(how) {
  for (j : A .. C) {
    if :: link[j] == live || link[j] == lagging -> disconnect(j, how) :: else fi;
    whole[j] = whole[j] && how == silent && !HAS(sameProcess)
  }
}

inline maybeKeep(possible, entries) {
  if :: possible -> roster = roster | entries :: true fi
}

/* ---- Granting resumes, from any state, once the faults stop and all that run are in reach ---- */

#define DEPARTED(i) (!RUNNING(i) && (roster & ENTRIES(i)))
#define ALL_HERE    (!DEPARTED(A) && !DEPARTED(B) && !DEPARTED(C) && evidence != doubtful)
#define PAUSE       (ALL_HERE -> (floorDropped -> 0 : FLOOR) : LONGEST(roster))

inline calm() {
  do
  :: for (k : A .. C) {
      if
      :: RUNNING(k) ->
        heartbeat(k);
        catchUp(k);
        if :: MAY_RECLAIM(k) -> reclaim(k) :: else fi;
        heartbeat(k)
      :: else
      fi
    }
    if
    :: MAY_OPEN || waited >= PAUSE -> break
    :: else -> tick(); waited++
    fi
  od;
  resumes = MAY_OPEN;
  assert(resumes);
  /* Nothing follows, so leave one final state rather than many. */
  wipe();
  for (k : A .. C) { vanish(k) }
  longer = false;
  waited = 0;
  faults = FAULTS
}

/* ---- The steps ---- */

active [3] proctype instance() {
  do
  :: d_step { RUNNING(me) -> heartbeat(me); SAY("sends a heartbeat") }
  :: d_step { MAY_RECLAIM(me) -> reclaim(me); SAY("has put back what it holds") }
  :: d_step { link[me] == lagging -> catchUp(me); SAY("reads the channel") }
  :: d_step { reply[me] -> remember(me, reply[me]); SAY("reads the late reply") }
  :: d_step { me == A && JOINED(A) && !longer && !left[A] -> longer = true; SAY("wants a longer lease") }
  :: d_step { COUNTS(me) && record != quiet && !left[me] && FREE(me) -> grant(me); SAY("is granted") }
  :: d_step { COUNTS(me) && !left[me] && TAKEN_BACK(me) -> lease[me] = 0; SAY("asks again, and its grant is taken back") }
  :: d_step {
      left[me] && !inside[me] -> inside[me] = true; SAY("enters");
      oneHolder = !inside[1 - me];
      assert(oneHolder)
    }
  :: d_step { COUNTS(me) && inside[me] && lease[me] -> SAY("renews"); rank(me); grant(me) }
  :: d_step { inside[me] -> stop(me); lease[me] = 0; SAY("releases") }

  /* Faults. The first is a lost reply, or on Cluster a failed check behind the batch. */
  :: d_step {
      FAULT(me != C && JOINED(me) && !left[me] && FREE(me));
      lease[me] = TTL(me); SAY("has a grant written and not believed")
    }
  :: d_step {
      FAULT(link[me] == live && record == open && current[me]);
      heartbeatScript(me); reply[me] = roster; SAY("sends a heartbeat, and the reply is slow")
    }
  :: d_step { FAULT(link[me] == live); link[me] = lagging; SAY("has its subscription held up") }
  :: d_step {
      FAULT(link[me] == live || link[me] == lagging); disconnect(me, closed); SAY("has its connections closed");
      whole[me] = whole[me] && !HAS(unbroken)
    }
  :: d_step {
      FAULT(record == open && (roster & NAME(me)) && (!left[me] || !HAS(lateToPrune)));
      roster = roster & ~ENTRIES(me); SAY("is pruned")
    }
  :: d_step {
      FAULT(current[me] && !left[me]); vanish(me); SAY("leaves");
      roster = roster & ~ENTRIES(me);
      awaited = awaited & ~ENTRIES(me)
    }
  :: d_step { FAULT(JOINED(me)); vanish(me); SAY("crashes") }
  od
}

active proctype server() {
  do
  :: d_step { tick(); printf("A tick passes\n") }
  :: d_step { MAY_OPEN -> endQuiet(); printf("The quiet period ends\n") }
  :: d_step {
      record != open && (RUNNING(A) || RUNNING(B) || RUNNING(C)) -> printf("The faults stop\n");
      calm()
    }

  :: d_step { FAULT(true); wipe(); printf("Redis is flushed\n") }
  :: atomic {
      FAULT(true);
      if
      :: d_step { replaceProcess(closed); printf("Redis closes its connections") }
      :: d_step { replaceProcess(silent); printf("Redis falls silent") }
      fi;
      if
      :: d_step { wipe(); printf(", and comes back empty\n") }
      /* A snapshot or a replica, of any age. */
      :: d_step { lose(stale, HAS(checkProcess)); roster = 0 }
        maybeKeep(link[A] != unborn, NAME(A));
        maybeKeep(roster && longer, LONGER);
        maybeKeep(link[B] != unborn, NAME(B));
        maybeKeep(link[C] != unborn, NAME(C));
        if :: dropKey() :: true fi;
        printf(", and comes back with roster %d and leases %d, %d\n", roster, lease[A], lease[B])
      fi
    }
  :: d_step { FAULT(!HAS(noDeletion)); dropKey(); printf("The key is deleted\n") }
  :: d_step { FAULT(!HAS(steadyClock) && lease[A]); lease[A]--; printf("Redis's clock jumps a tick\n") }
  od
}
