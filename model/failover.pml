/*
 * A replica is promoted while the old primary goes on answering. See docs/maintainers/model.md.
 *
 * recovery.pml covers how the roster is pieced together. Here it is only what was replicated.
 */
#include "rules.h"

mtype:rule = {
  none,
  belief, overlap, overlapAgain, holdRenewals, neverGoBack, proveJoin,
  promptNews, noHandPromotion, noStranger,
  split
};

/* In half seconds. */
#define NEWS    2
#define BELIEF  3
#define OVERLAP (NEWS + BELIEF)
#define FLOOR   4
#define LEASE   6

#define OLD 0
#define NEW 1
#define NAME(i)       (1 << i)
#define LEASE_ON(s, i) lease[2 * s + i]

mtype:state = { replica, promoted, quiet, open };

/* The servers */
mtype:state successor = replica;
byte lease[4], roster[2];
byte awaited, age;
byte overlapFor;  /* how long this epoch allows for belief in the old primary */
byte news;        /* for how much longer the witnesses may name the old primary */

/* The instances */
byte believes[2]; /* for how much longer it believes the old primary */
byte joining[2];  /* ticks until a witness could know of a promotion from before its join */
bool proven[2];   /* its join came before any promotion */
bool moved[2];    /* it has sent a heartbeat to the new primary */
bool current[2];
byte left[2];     /* its own count of its lease. At 0 it has been told */
byte strangers;   /* those that joined before the new epoch began, and are unknown in it */

/* Scratch, which rests at these values between steps and so adds no states. */
byte j = 2;
bool oneHolder = true;

inline countDown(timer) { if :: timer -> timer-- :: else fi }

inline tick() {
  for (j : A .. B) {
    countDown(LEASE_ON(OLD, j)); countDown(LEASE_ON(NEW, j));
    countDown(left[j]); countDown(believes[j]); countDown(joining[j])
  }
  if :: HAS(noHandPromotion) -> countDown(news) :: else fi;
  if :: successor == quiet && age < OVERLAP + LEASE -> age++ :: else fi
}

inline beginEpoch(wait) {
  successor = quiet;
  age = 0;
  overlapFor = wait;
  awaited = roster[NEW];
  strangers = roster[OLD] & ~roster[NEW]
}

inline heartbeatNew(i) {
  if :: successor == promoted -> beginEpoch(HAS(overlap) * OVERLAP) :: else fi;
  if :: successor == quiet -> awaited = awaited | NAME(i) :: else fi;
  roster[NEW] = roster[NEW] | NAME(i);
  strangers = strangers & ~NAME(i);
  moved[i] = true;
  current[i] = true;
  if :: HAS(neverGoBack) -> believes[i] = 0 :: else fi
}

inline reclaim(i) {
  if :: left[i] -> LEASE_ON(NEW, i) = left[i]; LEASE_ON(NEW, (1 - i)) = 0 :: else fi;
  awaited = awaited & ~NAME(i)
}

inline grant(s, i) {
  LEASE_ON(s, i) = LEASE;
  left[i] = LEASE;
  oneHolder = !left[1 - i];
  assert(oneHolder)
}

/* This variant keeps A on the old primary with its join replicated, and B on the new one. */
#define SPLIT      (WITH == split)
#define ON_OLD(i)  ((believes[i] || !HAS(belief)) && (!moved[i] || !HAS(neverGoBack)))
#define JOINED(i)  ((roster[OLD] & NAME(i)) && (proven[i] || !HAS(proveJoin)))
#define FREE(s, i) (!left[i] && !LEASE_ON(s, (1 - i)))
#define MAY_RECLAIM(i) (successor == quiet && current[i] && (awaited & NAME(i)))
#define MAY_RENEW  (successor == open || age >= overlapFor || !HAS(holdRenewals))
#define MAY_OPEN   (successor == quiet && age >= FLOOR && (!awaited || age >= overlapFor + LEASE))
/* A stranger stayed away for the whole floor, so the checks let it off: it takes no further part. */
#define LET_OFF(i) (successor == open && (strangers & NAME(i)))

active [2] proctype instance() {
  do
  :: d_step {
      !moved[me] && (successor == replica || news) && !LET_OFF(me) && !(SPLIT && me == B) ->
      believes[me] = BELIEF + 1; /* the answer may come at the very end of this tick */
      proven[me] = proven[me] || (roster[OLD] & NAME(me)) && !joining[me] && !SPLIT;
      SAY("hears the witnesses name the old primary")
    }
  :: d_step {
      ON_OLD(me) && !(roster[OLD] & NAME(me)) -> roster[OLD] = roster[OLD] | NAME(me); joining[me] = NEWS;
      SAY("joins on the old primary")
    }
  :: d_step {
      successor == replica && (roster[OLD] & NAME(me)) -> roster[NEW] = roster[NEW] | NAME(me);
      proven[me] = true; joining[me] = 0; SAY("has its join replicated")
    }
  :: d_step {
      ON_OLD(me) && JOINED(me) && FREE(OLD, me) && !LET_OFF(me) ->
      SAY("enters on the old primary"); grant(OLD, me)
    }
  :: d_step { ON_OLD(me) && left[me] && LEASE_ON(OLD, me) -> SAY("renews on the old primary"); grant(OLD, me) }

  :: d_step {
      successor != replica && !current[me] && !(SPLIT && me == A) ->
      heartbeatNew(me); SAY("sends a heartbeat to the new primary")
    }
  :: d_step { MAY_RECLAIM(me) -> reclaim(me); SAY("has put back what it holds") }
  :: d_step {
      current[me] && successor == open && FREE(NEW, me) ->
      SAY("enters on the new primary"); grant(NEW, me)
    }
  :: d_step {
      current[me] && left[me] && LEASE_ON(NEW, me) && MAY_RENEW ->
      SAY("renews on the new primary"); grant(NEW, me)
    }

  :: d_step { left[me] -> left[me] = 0; LEASE_ON(moved[me], me) = 0; SAY("releases") }
  od
}

active proctype servers() {
  do
  :: d_step { tick(); printf("Half a second passes\n") }
  :: d_step {
      successor == replica -> successor = promoted; news = (HAS(promptNews) -> NEWS : 2 * NEWS);
      printf("The replica is promoted, without the key\n")
    }
  :: d_step {
      MAY_OPEN -> successor = open; age = 0; awaited = 0; printf("The quiet period ends\n");
      strangers = (HAS(noStranger) -> strangers : 0);
      for (j : A .. B) { if :: LET_OFF(j) -> left[j] = 0 :: else fi }
      skip
    }
  /* The next instance remembers the roster, but sees no sign of the promotion. */
  :: d_step {
      successor == quiet -> beginEpoch(HAS(overlapAgain) * OVERLAP); printf("The new primary loses its data\n");
      for (j : A .. B) { LEASE_ON(NEW, j) = 0; current[j] = false }
      skip
    }
  od
}
